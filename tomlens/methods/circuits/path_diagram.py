"""`plot_circuit` draws what `path_patch` found, with a line from each sender to its receiver."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from plotly.graph_objects import Figure, Scatter

from tomlens.errors import TomlensError, check_number
from tomlens.methods.circuits.diagram import NEGATIVE, POSITIVE, level
from tomlens.methods.patching.result import Sweep
from tomlens.plots.theme import Title, finish, with_interval
from tomlens.results.graph import LOGITS, node_name


def plot_circuit(sweeps: Iterable[Sweep], threshold: float = 0.05) -> Figure:
    """Draw the results of `path_patch` as a diagram of heads, MLPs and the paths between them.

    A path whose interval includes zero is left out. A path into several receivers is drawn to each.

    Args:
        sweeps: Results of `path_patch`.
        threshold: The smallest size of effect that is drawn.

    Returns:
        A plotly figure.

    Examples:
        >>> figure = tomlens.plot_circuit([tomlens.path_patch(model, pairs)])
    """
    listed = list(sweeps) if isinstance(sweeps, Iterable) else [sweeps]
    are_paths = all(isinstance(s, Sweep) and "receivers" in s.record["arguments"] for s in listed)
    if not listed or not are_paths:
        raise TomlensError("plot_circuit takes a list of results of tomlens.path_patch.")
    check_number("threshold", threshold)
    shares, edges = all(sweep.can_normalize for sweep in listed), []
    for sweep in listed:
        arguments, panel = sweep.record["arguments"], sweep.panel(shares)
        table = panel.to_dataframe().reset_index()
        shown = (table["value"].abs() >= threshold) & ~(table["low"] * table["high"] <= 0)
        receivers = [node_name(*node) for node in arguments["receivers"]] or [LOGITS]
        for row in table[shown].to_dict("records"):
            sender = node_name(row["layer"], row.get("head"))
            above = [name for name in receivers if level(name) > level(sender)]
            found = {name: row[name] for name in ("value", "low", "high")}
            found |= {"sender": sender, "joint": len(above) > 1}
            into = {to: arguments["into"] if to.startswith("L") else "" for to in above}
            edges += [found | {"receiver": to, "into": into[to]} for to in above]
    if not edges:
        raise TomlensError(
            f"No path has an effect of {threshold} that differs from zero. Lower it."
        )
    first = listed[0]
    legend = (
        f"Paths of at least {threshold:g} ({first.unit(shares)}). Blue is positive and red "
        "negative; a dashed path's effect is into several receivers at once."
    )
    notes = dict.fromkeys(note for sweep in listed for note in sweep.warnings())
    return _draw(edges, Title("Circuit", [first.subtitle(), legend, *notes]))


def _draw(edges: Sequence[Mapping[str, Any]], title: Title) -> Figure:
    """Draw nodes layer above layer, with a line for each path between them.

    An edge has a `sender`, a `receiver`, the input that it goes `into`, its `value`, `low` and
    `high`, and `joint`: whether that value is for several receivers at once.
    """
    by_layer, nodes = defaultdict(list), {e[end] for e in edges for end in ("sender", "receiver")}
    for name in sorted(nodes, key=lambda name: (level(name), len(name), name)):
        by_layer[level(name)].append(name)
    # Layers are staggered, so that a long edge seldom runs through a node.
    places = {
        name: ((n + 0.5 + 0.5 * (row * 0.618 % 1 - 0.5) * (name != LOGITS)) / len(names), row)
        for row, names in enumerate(by_layer.values())
        for n, name in enumerate(names)
    }

    figure, strongest = Figure(), max(abs(edge["value"]) for edge in edges)
    for edge in edges:
        x, y = np.linspace(places[edge["sender"]], places[edge["receiver"]], 4).T.tolist()
        colour = POSITIVE if edge["value"] > 0 else NEGATIVE
        width, dash = 1 + 5 * abs(edge["value"]) / strongest, "dash" if edge["joint"] else "solid"
        text = f"{edge['value']:.2f}" + (f" ({edge['into']})" if edge["into"] else "")
        path = Scatter(x=x, y=y, line={"color": colour, "width": width, "dash": dash}, opacity=0.6)
        hover = with_interval(edge["value"], edge["low"], edge["high"])
        figure.add_trace(path.update(mode="lines", hovertext=hover, hoverinfo="text"))
        if not edge["joint"]:
            figure.add_annotation(x=x[1], y=y[1], text=text, showarrow=False, bgcolor="white")
    x, y = zip(*places.values(), strict=True)
    marker = {"size": 50, "color": "white", "line": {"color": "#333", "width": 1.5}}
    figure.add_scatter(
        x=x, y=y, text=list(places), mode="markers+text", marker=marker, hoverinfo="skip"
    )
    figure.update_xaxes(visible=False, range=[-0.05, 1.05])
    figure.update_yaxes(visible=False, range=[-0.5, max(y) + 0.5])
    width = max(780, 70 * max(map(len, by_layer.values())))
    return finish(figure.update_layout(showlegend=False), title, width, 95 * int(max(y) + 1) + 50)
