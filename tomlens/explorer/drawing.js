// Draws the explorer's panels from the data that panels.py makes. Text enters the page only as
// text nodes, and never as HTML.

const SVG_TAGS = new Set(["svg", "g", "rect", "circle", "text", "title", "line"]);

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

// The probability of a long answer is tiny, and must still be seen to move.
const fixed = (value) =>
  value === null ? "undefined" : value && Math.abs(value) < 0.001 ? value.toExponential(1) : value.toFixed(3);
const withInterval = ([value, low, high]) =>
  fixed(value) + (low === null ? "" : ` [${fixed(low)}, ${fixed(high)}]`);
const every = (count, most) => Math.ceil(count / most);

// A cell's index on the sweep's own axes: a sweep over layers alone has one.
const indexOf = (grid, row, column) => (grid.axis === "layer" ? [row] : [row, column]);

function drawHeatmap(grid, onPick) {
  const rows = grid.values.length, columns = grid.labels.length, isHeads = grid.axis === "head";
  const width = Math.max(isHeads ? 10 : 14, Math.min(44, Math.floor(400 / columns)));
  const height = Math.max(8, Math.min(26, Math.floor(340 / rows)));
  const longest = Math.max(...grid.labels.map((label) => label.length));
  const slant = isHeads ? 0 : 6 * Math.min(longest, 24);
  const left = 44, right = Math.max(16, slant * 0.6), bottom = 38 + slant;
  const top = (row) => (rows - 1 - row) * height + 2;
  const svg = make("svg", { width: left + columns * width + right, height: rows * height + bottom });

  grid.values.forEach((values, row) => {
    values.forEach((value, column) => {
      const shade = Math.round(50 + (50 * value) / grid.limit);
      const interval = withInterval([value, grid.low[row][column], grid.high[row][column]]);
      const x = left + column * width, y = top(row), index = indexOf(grid, row, column);
      const cell = make(
        "rect",
        { x, y, width, height, fill: value === null ? "#999" : grid.colours[shade],
          "data-cell": index.join(), onclick: (event) => onPick(index, event) },
        make("title", {}, `layer ${row}, ${grid.labels[column]}: ${interval}`),
      );
      svg.append(cell);
      if (grid.significant[row][column])
        svg.append(make("circle", { cx: x + width / 2, cy: y + height / 2, r: 2.3 }));
    });
    if (row % every(rows, 20) === 0)
      svg.append(make("text", { x: left - 5, y: top(row) + height / 2 + 4, class: "end" }, `${row}`));
  });
  grid.labels.forEach((label, column) => {
    if (isHeads && column % every(columns, 16)) return;
    const place = `translate(${left + (column + 0.5) * width} ${rows * height + 14})`;
    const turned = isHeads ? { transform: place, class: "middle" } : { transform: `${place} rotate(55)` };
    svg.append(make("text", turned, label));
  });
  const middle = { class: "middle" };
  svg.append(
    make("text", { ...middle, transform: `translate(12 ${(rows * height) / 2}) rotate(-90)` }, "layer"),
    make("text", { ...middle, x: left + (columns * width) / 2, y: rows * height + bottom - 6 },
      grid.axis === "layer" ? "" : grid.axis),
    make("g", { class: "marks" }),
  );
  const ramp = make("span", { class: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${grid.colours.join()})`;
  const limit = grid.limit.toPrecision(2);
  return [
    make("h4", {}, grid.heading),
    make("div", { class: "scroll" }, svg),
    make("p", {}, `−${limit} `, ramp, ` ${limit}  ${grid.unit}`),
    make("p", { class: "note" }, "Dots survive a family-wise test at 5%."),
    ...grid.notes.map((note) => make("p", { class: "note" }, note)),
  ];
}

function markCells(root, cell, heads) {
  const frame = (index, kind) => {
    const box = root.querySelector(`[data-cell="${index.join()}"]`);
    const place = ["x", "y", "width", "height"].map((name) => [name, box?.getAttribute(name)]);
    return box && make("rect", { ...Object.fromEntries(place), class: kind });
  };
  const frames = [...heads.map((head) => frame(head, "selected")), frame(cell, "current")];
  root.querySelector(".marks")?.replaceChildren(...frames.filter(Boolean));
}

function drawChanges(detail, chosen, onPick) {
  const count = detail.changes.length, step = Math.max(4, Math.min(24, 360 / count));
  const most = Math.max(0, ...detail.changes), least = Math.min(0, ...detail.changes);
  const y = (value) => 8 + (64 * (most - value)) / (most - least || 1);
  const bars = detail.changes.map((value, pair) =>
    make(
      "g",
      { "data-pair": pair, class: pair === chosen ? "bar current" : "bar", onclick: () => onPick(pair) },
      make("title", {}, `pair ${pair}: ${fixed(value)}`),
      make("rect", { x: 48 + pair * step, y: 0, width: step, height: 80, class: "target" }),
      make("rect", { x: 49 + pair * step, y: y(Math.max(value, 0)), width: step - 2,
        height: Math.max(1, Math.abs(y(value) - y(0))) }),
    ),
  );
  const ticks = [...new Set([most, least])].map((value) =>
    make("text", { x: 44, y: y(value) + 4, class: "end" }, value ? value.toPrecision(2) : "0"),
  );
  return [
    make("h4", {}, detail.heading),
    make("p", { class: "note" }, `The ${detail.unit} in each pair. Click one to read it.`),
    make("div", { class: "scroll" }, make("svg", { width: 52 + count * step, height: 80 }, bars, ticks)),
  ];
}

function drawStory(detail, { colours, names }) {
  const colour = (name) => colours[detail.spans.indexOf(name) % colours.length];
  const told = (side, isAttention) => {
    const tokens = side.tokens.map((token) => {
      const title = isAttention ? fixed(token.attention) : token.spans.join(", ");
      const node = make("span", { title, class: !isAttention && token.patched && "patched" }, token.text);
      const strength = isAttention ? 85 * Math.sqrt(token.attention) : 28;
      const hue = isAttention ? colours[0] : token.spans.length && colour(token.spans.at(-1));
      if (hue) node.style.background = `color-mix(in srgb, ${hue} ${strength}%, transparent)`;
      return node;
    });
    const right = isAttention ? [] : [" → ", make("bdi", { class: "right" }, side.right)];
    return make("div", { class: "told" }, make("b", {}, names[side.side]),
      make("div", { dir: "auto", class: "text" }, tokens), make("div", {}, right));
  };
  const key = detail.spans.map((name) => {
    const chip = make("bdi", { class: "chip" }, name);
    chip.style.background = `color-mix(in srgb, ${colour(name)} 28%, transparent)`;
    return chip;
  });
  const patched = detail.changes && make("span", { class: "patched" }, "patched");
  const attention = detail.has_attention
    ? [make("h4", {}, "Its attention from the last token"), ...detail.sides.map((s) => told(s, true))]
    : [];
  return [
    make("div", { class: "story" }, detail.sides.map((side) => told(side, false))),
    make("p", { class: "note" }, key, patched),
    make("div", { class: "attention" }, attention),
  ];
}

function drawScores(scores, { colours, names }) {
  const largest = Math.max(...scores.rows.flatMap((row) => [...row.answer, ...row.foil]));
  const bar = (estimate, colour) => {
    const fill = make("span", { class: "fill" });
    Object.assign(fill.style, { width: `${(100 * estimate[0]) / (largest || 1)}%`, background: colour });
    return make("td", {}, make("span", { class: "track" }, fill), withInterval(estimate));
  };
  const header = ["prompt", "run", "p(answer)", "p(foil)"].map((name) => make("th", {}, name));
  const rows = scores.rows.map((row) =>
    make("tr", { "data-run": `${row.side} ${row.name}` }, make("td", {}, names[row.side]),
      make("td", {}, row.name), bar(row.answer, colours[0]), bar(row.foil, colours[1])),
  );
  const control = scores.control
    ? `The same edit goes to ${scores.control}, drawn at random from the same layers.`
    : "These layers have no other heads to compare with.";
  return [
    make("table", { "data-strength": scores.strength }, make("tr", {}, header), rows),
    make("p", { class: "note" }, `Means over these pairs, with 95% intervals. ${control} `,
      "tomlens.validate tests heads on new stories."),
  ];
}

function drawReplies(replies, { names }) {
  const header = [`reply to pair ${replies.pair}`, "unedited", "edited"].map((n) => make("th", {}, n));
  const rows = [names.clean, names.corrupt].map((side, index) =>
    make("tr", {}, make("td", {}, side),
      ["unedited", "edited"].map((run) =>
        make("td", { dir: "auto", class: `text ${run}` }, replies[run][index].replaceAll("\n", "↵")))),
  );
  return [make("table", { "data-strength": replies.strength }, make("tr", {}, header), rows)];
}
