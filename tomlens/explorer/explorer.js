// Builds the explorer's controls, and redraws each panel when its data changes. widget.py joins
// drawing.js and this file into one module.

const SLIDERS = {
  ablate: { min: 0, max: 1, step: 0.05, unit: () => "of their output removed" },
  steer: { min: -8, max: 8, step: 0.25, unit: (names) => `× the mean of ${names.clean} − ${names.corrupt} added` },
};

function render({ model, el }) {
  const get = (name) => model.get(`_${name}`);
  const set = (changes) => {
    for (const [name, value] of Object.entries(changes)) model.set(`_${name}`, value);
    model.save_changes();
    poll();
  };
  const send = (order) => {
    model.send({ do: order });
    poll();
  };
  const menu = get("menu"), listeners = [];

  // In Colab the front end polls the kernel, one message at a time. It stops only after several
  // idle answers in a row, since a new choice may still be on its way.
  let patience = 0, timer;
  const ask = () => model.send({ do: "poll" });
  const poll = () => {
    if (menu.polls && !patience) ask();
    patience = 3;
  };
  listeners.push(["msg:custom", ({ busy }) => {
    clearTimeout(timer); // each view of the widget hears every answer
    if (patience && (patience = busy ? 3 : patience - 1)) timer = setTimeout(ask, 200);
  }]);
  const follow = (names, update) => {
    for (const name of names) listeners.push([`change:${name === "code" ? "" : "_"}${name}`, update]);
    update();
  };
  const panel = (kind, names, draw) => {
    const node = make("div", { class: kind });
    follow(names, () => node.replaceChildren(...draw().filter(Boolean)));
    return node;
  };
  const button = (text, onclick, more = {}) => make("button", { type: "button", onclick, ...more }, text);
  const select = (name, options, onchange) => {
    const node = make("select", { name, onchange: () => onchange(node.value) });
    follow([name, "site"], () => {
      node.replaceChildren(...options().map((value) => make("option", { value }, `${value}`)));
      node.value = get(name);
    });
    return make("label", {}, `${name} `, node);
  };

  const isSelected = (head) => get("heads").some((other) => other.join() === head.join());
  const toggled = (head) =>
    isSelected(head) ? get("heads").filter((other) => other.join() !== head.join()) : [...get("heads"), head];
  const pick = (cell, event) => {
    const adds = event.shiftKey || event.ctrlKey || event.metaKey;
    set(adds && get("grid").axis === "head" ? { cell, heads: toggled(cell) } : { cell });
  };
  const heatmap = panel("heatmap", ["grid"], () => (get("grid").values ? drawHeatmap(get("grid"), pick) : []));
  follow(["grid", "cell", "heads"], () => markCells(heatmap, get("cell"), get("heads")));

  const code = make("pre", { class: "code", hidden: "" });
  follow(["code"], () => (code.textContent = model.get("code")));
  const showCode = () => {
    code.hidden = !code.hidden;
    // Some front ends forbid the clipboard. One click on the code selects it all.
    if (!code.hidden) navigator.clipboard?.writeText(code.textContent).catch(() => {});
  };

  // Built once, so that a click on Cancel is not lost to a redraw.
  const bar = make("progress", { max: 1 }), stage = make("span", { class: "note" });
  const status = make("span", { class: "status" }, button("Cancel", () => send("cancel")), bar, stage);
  follow(["status"], () => {
    status.style.visibility = get("status").stage ? "visible" : "hidden";
    stage.textContent = get("status").stage ?? "";
    bar.value = get("status").share ?? 0;
  });
  const again = () => button("Run again", () => send("run"));
  const error = panel("error", ["error"], () =>
    get("error") ? [make("span", { role: "alert" }, get("error")), again()] : [],
  );
  const old = panel("note", ["grid"], () =>
    get("grid").is_old ? ["A cell has run since this heatmap was made. If it changed the model: ", again()] : [],
  );

  const slider = make("input", { type: "range", "aria-label": "strength",
    oninput: () => set({ strength: slider.valueAsNumber }) });
  const amount = make("span");
  follow(["action", "strength"], () => {
    const { unit, ...range } = SLIDERS[get("action")];
    Object.assign(slider, range).value = get("strength");
    amount.textContent = `${get("strength").toFixed(2)} ${unit(menu.names)}`;
  });
  const selection = panel("row", ["grid", "cell", "heads"], () => {
    const cell = get("cell"), canAdd = cell.length && !isSelected(cell);
    return [
      make("b", {}, "Heads"),
      ...get("heads").map((head) =>
        button(`${head.join(".")} ×`, () => set({ heads: toggled(head) }), { title: "Remove" })),
      canAdd && button(`Add ${cell.join(".")}`, () => set({ heads: toggled(cell) })),
      make("span", { class: "note" }, "Shift-click cells to select them."),
    ];
  });
  const controls = make("div", { class: "row" },
    select("action", () => Object.keys(SLIDERS), (action) => set({ action, strength: 1 })), slider, amount);
  const scores = panel("scores", ["scores"], () => (get("scores").rows ? drawScores(get("scores"), menu) : []));
  const replies = panel("replies", ["replies"], () => (get("replies").edited ? drawReplies(get("replies"), menu) : []));
  const isStale = (shown) => ["strength", "action", "heads"].some((name) => `${shown[name]}` !== `${get(name)}`);
  const editor = make("div", { class: "editor" }, selection, controls, scores, replies);
  follow(["grid", "heads", "action", "strength", "scores", "replies"], () => {
    editor.hidden = get("grid").axis !== "head";
    controls.hidden = !get("heads").length;
    scores.classList.toggle("stale", isStale(get("scores")));
    replies.classList.toggle("stale", isStale(get("replies")));
  });

  const detail = panel("detail", ["detail", "probe", "pair"], () => {
    const found = get("detail");
    if (!found.sides) return [];
    const changes = found.changes
      ? drawChanges(found, get("pair"), (pair) => set({ pair }))
      : [make("h4", {}, "Click a cell")];
    return [...changes, ...drawStory(found, menu), make("p", { class: "probe" }, get("probe"))];
  });

  const toolbar = make("div", { class: "row" },
    select("site", () => Object.keys(menu.places), (site) => set({ site, at: menu.places[site][0] })),
    select("at", () => menu.places[get("site")], (at) => set({ at })),
    select("pair", () => [...Array(menu.pairs).keys()], (pair) => set({ pair: Number(pair) })),
    button("Python", showCode), status);
  el.append(make("div", { class: "tomlens tex2jax_ignore mathjax_ignore" },
    toolbar, error, old, code, make("div", { class: "columns" }, heatmap, detail), editor));

  for (const [event, update] of listeners) model.on(event, update);
  send("start");
  return () => listeners.forEach(([event, update]) => model.off(event, update));
}

export default { render };
