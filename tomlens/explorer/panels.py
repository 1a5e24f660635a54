"""The data for each panel of the explorer, the notebook widget of `tomlens.explore`.

`widget.py` calls these functions, and sends their plain values to drawing.js in the browser, which
shows all text in them as text, and never as HTML. The main panel is the heatmap of a patching
*sweep*, in which a *cell* is a layer and perhaps a head or a position. A `Choice` holds what the
user has clicked. A *pair* has two *sides*, a clean and a corrupt prompt, and two continuations, the
clean prompt's right `answer` and its `foil`. A *span* is a named part of the prompts.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from plotly.colors import sample_colorscale

from tomlens.edits.base import Edits
from tomlens.engine.text.columns import choose_columns
from tomlens.explorer.choice import Choice
from tomlens.explorer.session import Session
from tomlens.methods.attribution.result import SIDES
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes.result import Probes
from tomlens.plots.theme import DIVERGING, shown_token
from tomlens.results.statistics import SHARE, Estimate, mean_estimate
from tomlens.stories.items import group_labels, merge_copies

PanelData = dict[str, Any]


def _numbers(values: Any) -> Any:
    """Numbers as nested lists, with None for those that JSON cannot hold, such as NaN."""
    return np.where(np.isfinite(values), np.asarray(values, float), None).tolist()  # type: ignore[call-overload]


def grid(sweep: Sweep) -> PanelData:
    """The heatmap: each cell's effect, interval and significance, with labels and colours."""
    shares = sweep.can_normalize
    panel, title = sweep.panel(shares), sweep.title()
    axis = str(panel["value"].dims[-1])
    if "token" in panel.coords:
        axis, labels = "token", list(map(shown_token, panel["token"].values.tolist()))
    else:
        labels = [panel.attrs["at"]] if axis == "layer" else list(map(str, panel[axis].values))
    shape = panel.sizes["layer"], len(labels)
    value, low, high = (panel[name].values.reshape(shape) for name in ("value", "low", "high"))
    limit = float(np.abs(value[np.isfinite(value)]).max(initial=0)) or 1.0
    return {
        "heading": title.heading,
        "notes": title.lines,
        "axis": axis,
        "labels": labels,
        "unit": sweep.unit(shares),
        "limit": limit,
        "colours": sample_colorscale(DIVERGING, 101),
        "values": _numbers(value),
        "low": _numbers(low),
        "high": _numbers(high),
        "significant": panel["significant"].values.reshape(shape).tolist(),
    }


def cell(sweep: Sweep, choice: Choice) -> PanelData:
    """The clicked cell: how much its patch changes the metric in each pair."""
    layout, unit = sweep.layout, sweep.unit(sweep.can_normalize)
    labels = (layout[dim][at].item() for dim, at in zip(layout.dims, choice.cell, strict=True))
    changes = (sweep.scores[:, *choice.cell].astype(float) - sweep.corrupt).values
    return {
        "heading": f"{choice.site} {sweep.describe_cell(labels)} ({unit})",
        "unit": f"change in {sweep.record['metric']}",
        "changes": _numbers(changes),
    }


def story(session: Session, choice: Choice) -> PanelData:
    """The chosen pair's tokens, each with its spans, its attention, and whether it is patched."""
    pair, tokens = session.pairs[choice.pair], session.encoded[choice.pair]
    columns, attention = choose_columns(session.encoded, choice.at), session.attention(choice)
    spans = choose_columns(session.encoded, "spans") if session.spans else None
    # The last column of a sweep by spans is the last token, and no span, so it is left out.
    named = list(zip(spans.names[:-1], spans.by_pair[choice.pair], strict=False)) if spans else []
    # A column is a set of tokens that are patched together. If the sweep has no axis of positions,
    # `swept` is false and there is only column 0.
    column = columns.by_pair[choice.pair][choice.cell[-1] * columns.swept] if choice.cell else None
    sides = []
    for number, side in enumerate(SIDES):
        prompt = getattr(tokens, side)
        # A link is a position in the clean prompt with its partner in the corrupt one.
        patched = {link[number] for link in column.links} if column else set()
        words = session.encoder.words(prompt)
        described = [
            {
                # A token with no text of its own, such as BOS, shows its name.
                "text": run if prompt.token_texts[at] else words[at],
                "spans": [name for name, span in named if at in getattr(span, side)],
                "patched": at in patched,
                "attention": None if attention is None else float(attention[number, at]),
            }
            for at, run in enumerate(prompt.disjoint_texts)
        ]
        right = pair.answer if side == "clean" or pair.same_answer else pair.foil
        sides.append({"side": side, "tokens": described, "right": str(right)})
    return {"sides": sides, "spans": session.spans, "has_attention": attention is not None}


def probe(probes: Probes, choice: Choice) -> str:
    """A sentence on the accuracy of the linear probe that was fitted on the clicked head.

    It is set against chance, and against the best baseline that sees only the words of the text.
    """
    (index,) = probes.cell_indices([choice.head])
    found = Estimate(probes.accuracy.values[index], *probes.interval.values[index])
    words = probes.baselines[probes.best_baseline].value
    return (
        f"Probe for {probes.target!r}: {found} on {probes.tested.sum()} test statements, read at "
        f"{probes.record['arguments']['at']!r}. Chance is {probes.chance:.2f}, and word counts "
        f"get {words:.2f}."
    )


def probabilities(session: Session, runs: Mapping[str, Edits | None]) -> list[PanelData]:
    """The mean probabilities of answer and foil, in a row for each side and each run.

    `runs` maps a name such as "unedited" or "edited" to the edits of that run.
    """
    found = {name: session.probabilities(edits) for name, edits in runs.items()}
    groups, rows = np.array(merge_copies(session.pairs, group_labels(session.pairs))), []
    for side in SIDES:
        for name, run in found.items():
            means = {k: mean_estimate(p, groups, session.seed, SHARE) for k, p in run[side].items()}
            rows.append({"side": side, "name": name} | {k: _numbers(m) for k, m in means.items()})
    return rows
