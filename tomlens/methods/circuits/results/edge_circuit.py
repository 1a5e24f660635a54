"""`EdgeCircuit`, the result of `find_circuit`: a score for every edge of the model.

The *gap* is the metric on a pair's clean prompt minus that on its corrupt one, and scores are
shares of it. The data hold each edge's raw score summed over a *block* of pairs. A block is one
scenario, or several if the scores of all would not fit in memory. Intervals leave out whole blocks.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from plotly.graph_objects import Figure

from tomlens import disk
from tomlens.errors import TomlensError, check_count, counted
from tomlens.methods.circuits.diagram import draw_edges
from tomlens.methods.circuits.edges import FIELDS, NEGLIGIBLE, Edge, Edges, describe
from tomlens.methods.circuits.joining import choose_arrows
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.breakdown import shared_notes
from tomlens.results.graph import Graph, Numbers
from tomlens.results.latex import Table
from tomlens.results.pair_result import MIN_EFFECT, PairResult
from tomlens.results.record import Record
from tomlens.results.statistics import ALPHA, MIN_GROUPS_TO_FLIP, Ratio
from tomlens.stories.pair import scenarios

# So many of the strongest edges get the bootstrap's wider intervals, and are tested.
_STRONG = 2000
# Tables and tests are computed in pieces of about this many scores.
_AT_ONCE = 2**21


class EdgeArguments(TypedDict):
    """The stored arguments of `find_circuit`, with the model's graph and identity.

    `texts` has the words of each span in the first pair's clean prompt.
    """

    at: str
    gradient_steps: int
    n_layers: int
    n_heads: int
    parallel: bool
    spans: list[str]
    texts: dict[str, str]
    identity: dict[str, Any]


class EdgeCircuit(PairResult):
    """The estimated effect of every edge, with intervals and, if there is one, a control's effect.

    A positive score means that the edge, by carrying its clean value, favours the clean answer.
    """

    kind = "edge circuit"
    record: Record[EdgeArguments]

    @cached_property
    def graph(self) -> Graph:
        """The model's edges, in the order of the stored scores."""
        of = self.record["arguments"]
        return Graph(of["n_layers"], of["n_heads"], of["parallel"], tuple(of["spans"]))

    @property
    def control(self) -> "EdgeCircuit | None":
        """The scores of the control's pairs, if any were given."""
        return self.parts.get("control")

    @cached_property
    def edges(self) -> pd.DataFrame:
        """A table of all edges, the largest score first, whatever its sign."""
        parts = (self.rows(self.ranking[some]) for some in self._pieces(len(self.ranking)))
        return Table(pd.concat(parts, ignore_index=True))

    @cached_property
    def ranking(self) -> Numbers:
        """The numbers of all edges in `graph`, the largest score first."""
        return rank_edges(self.data["scores"].values, self.graph)

    def top(self, k: int = 200, *, specific: bool = False) -> Edges:
        """The strongest edges, for `evaluate_circuit`. Their `.heads` go wherever heads do.

        Args:
            k: How many edges.
            specific: Take only those that are weaker in the control, from the strongest 2,000 (or
                k). There may be fewer than k.

        Returns:
            A list of edges, each a tuple of sender, receiver, input and span.
        """
        check_count("k", k)
        if k > len(self.ranking):
            raise TomlensError(f"k is {k}, but there are only {len(self.ranking)} edges. Lower k.")
        if specific and (reason := self.why_uncontrolled):
            raise TomlensError(f"No edge can be shown to be specific. {reason}")
        table = self.rows(self.ranking[: max(k, _STRONG) if specific else k])
        table = table[table["is_specific"]].head(k) if specific else table
        rows = table[[*FIELDS, "score"]].itertuples(index=False)
        return Edges(Edge(names, score, self) for *names, score in rows)

    @property
    def verified(self) -> pd.DataFrame:
        """The edges that were also patched exactly, with that effect and its interval."""
        estimates = [self._estimate(one) for one in self.data["exact"].values.T.astype(float)]
        exact = pd.DataFrame(estimates, columns=["exact", "exact_low", "exact_high"])
        return self.rows(self.data["verified"].values.astype(int))[[*FIELDS, "score"]].join(exact)

    @cached_property
    def estimate_error(self) -> float:
        """The mean distance of the verified edges' scores from their exact effects."""
        return float((self.verified["score"] - self.verified["exact"]).abs().mean())

    @cached_property
    def chosen_on(self) -> frozenset[str]:
        """The scenarios that ranked the edges, so that a later test can warn if it uses them."""
        return frozenset().union(*map(scenarios, self.pairs))

    def plot(self, k: int = 40, *, join: bool = True) -> Figure:
        """Draw the strongest edges, with the spans along the bottom and the layers upward.

        Args:
            k: How many edges. Those that carry next to nothing are left out.
            join: Also draw the weaker edges that join these to the story and the logits.

        Returns:
            A plotly figure.
        """
        count, arguments = len(_without_negligible(self.to_frame(k=k))), self.record["arguments"]
        scores = self.data["scores"].values.sum(0)
        arrows = choose_arrows(self.graph, scores, self.ranking[:count], join=join)
        table = self.rows(np.array([arrow.edge for arrow in arrows]))
        heading = f"The {count} strongest edges"
        heading += f", and {len(arrows) - count} that join them" * (len(arrows) > count)
        reading = (
            f"A wider arrow has a larger effect, up to {table['score'].abs().max():.2f} "
            f"({self.scale_name}). Attention is an arrow from one span to a head in a later one."
        )
        title = Title(heading, [self.subtitle(), reading, *self.notes])
        return draw_edges(table, arrows, arguments["spans"], arguments["texts"], title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        first, *others = results.values()
        if any(other.graph != first.graph for other in others):
            raise TomlensError("These circuits have other edges or spans. Plot each by itself.")
        series = {
            name: result.rows(first.ranking[:12]).rename(columns={"score": "value"})
            for name, result in results.items()
        }
        names = [describe(*edge).replace(" at ", "\nat ") for edge in first.top(12)]
        title = Title("The strongest edges of the first circuit", shared_notes(results))
        return interval_bars(names, series, title, "", first.scale_name)

    def to_json(
        self, path: disk.FilePath | None = None, *, k: int = 200, overwrite: bool = False
    ) -> str | Path:
        """Export the strongest edges, with their nodes, the model's name and the notes, as JSON.

        Args:
            path: Where to write. Without one, the text is returned.
            k: How many edges.
            overwrite: Replace a file that tomlens did not write, or that has been changed since.

        Returns:
            The path of the file, or the text.
        """
        table = self.to_frame(k=k)
        exported = {
            "model": self.record["model"],
            "metric": self.record["metric"],
            "unit": self.scale_name,
            "spans": self.graph.spans,
            "edges_scored": len(self.ranking),
            "notes": self.notes,
            "nodes": list(dict.fromkeys(table[["sender", "receiver"]].to_numpy().ravel())),
            "edges": table.astype(object).where(table.notna(), None).to_dict("records"),
        }
        text = json.dumps(exported, indent=1)
        return (
            text
            if path is None
            else disk.write(path, text.encode(), "circuit", overwrite=overwrite)
        )

    @cached_property
    def _blocks(self) -> Numbers:
        """The numbers of the blocks that this result or its control has."""
        parts = [self, *self.parts.values()]
        return np.unique(np.concatenate([one.data["block"].values for one in parts]))

    def _pieces(self, edges: int) -> list[slice]:
        """Cut so many edges into pieces, whose memory does not grow with the number of blocks."""
        step = max(1, _AT_ONCE // max(16, len(self._blocks)))
        return [slice(start, start + step) for start in range(0, edges, step)]

    def _ratio_of(self, part: "EdgeCircuit", numbers: Numbers | slice) -> Ratio:
        """The scores of some edges in this result or its control, over the blocks of both."""
        # A control whose answer stays has no gap of its own, so it takes that of the stories.
        scale = (
            (part.clean - part.corrupt).values.astype(float)
            if part.can_normalize
            else np.ones(len(part.pairs))
        )
        if part.answers_stay and self.can_normalize:
            scale = np.full(len(part.pairs), self.gap.value)
        blocks, scores = self._blocks, part.data["scores"].values[:, numbers]
        top = np.zeros((len(blocks), scores.shape[1]))
        top[np.searchsorted(blocks, part.data["block"].values)] = scores
        places = np.searchsorted(blocks, part.data["block_of"].values)
        return Ratio(top, np.bincount(places, scale, len(blocks)))

    def _with_interval(self, ratios: list[Ratio], numbers: Numbers) -> Float[np.ndarray, "3 edge"]:
        """A sum of ratios, with its bounds. Weak edges get Student's interval alone, for speed."""
        sizes = ratios[0].denominator
        values = statistics.weighted(ratios, statistics.leave_outs(len(sizes), self.seed))
        bounds, n = np.full((len(numbers), 2), np.nan), len(values) - 1
        if n > 1:
            half = values[1:].std(0) * (n - 1) ** 0.5 * statistics.t_quantile(n - 1)
            bounds = values[0, :, None] + half[:, None] * [-1, 1]
            strong = np.isin(numbers, self.ranking[:_STRONG])
            bounds[strong] = statistics.jackknife_bounds(values[:, strong], self.seed, sizes=sizes)
        return np.vstack([values[0], bounds.T])

    def rows(self, numbers: Numbers) -> pd.DataFrame:
        """The rows of `edges` for the edges with these numbers."""
        graph, ends, own = self.graph, self.graph.ends(numbers), self._ratio_of(self, numbers)
        nodes, inputs = zip(*graph.receivers, strict=True)
        named = graph.senders, nodes, inputs, graph.spans
        places = ends.sender, ends.receiver, ends.receiver, ends.span
        table = pd.DataFrame(
            {f: pd.Index(n).take(at) for f, n, at in zip(FIELDS, named, places, strict=True)}
        )
        has_stories = np.isin(self._blocks, self.data["block"].values)
        alone = Ratio(own.numerator[has_stories], own.denominator[has_stories])
        table["score"], table["low"], table["high"] = self._with_interval([alone], numbers)
        table["raw"] = own.numerator.sum(0) / len(self.pairs)
        exact = self.data["exact"].values.sum(0, dtype=float) / own.denominator.sum()
        table["exact"] = pd.Series(exact, self.data["verified"].values).reindex(numbers).to_numpy()
        if self.control is not None and not self.why_uncontrolled:
            top, bottom = theirs = self._ratio_of(self.control, numbers)
            table["control"] = statistics.point([theirs])
            lead = self._with_interval([own, Ratio(-top, bottom)], numbers)
            table["specific"], table["specific_low"], table["specific_high"] = lead
            table["p"] = self._p_values.reindex(numbers).to_numpy()
            score = table["score"].to_numpy()
            is_weaker = abs(score) > 2 * abs(table["control"]) + MIN_EFFECT
            table["is_specific"] = is_weaker & (lead[1:] * np.sign(score) > 0).all(0)
        return table

    @cached_property
    def why_uncontrolled(self) -> str:
        """The reason why no control is subtracted, or "" if one is."""
        if self.control is None:
            return "There is no control. Give find_circuit one, as control=."
        if self.can_normalize and (self.control.can_normalize or self.control.answers_stay):
            return ""
        return (
            f"The control is not subtracted, since {'its' if self.can_normalize else 'the'} gap is "
            "not shown to differ from zero. Use more pairs, or stories that the model can do."
        )

    @cached_property
    def _p_values(self) -> pd.Series:
        """The test of the stories against the control, corrected for searching all edges.

        It takes the edges whose terms are largest, whatever their signs. That choice does not
        change when signs are flipped, so the test stays valid.
        """
        assert self.control is not None

        def terms(numbers: Numbers | slice) -> np.ndarray:
            own, (top, bottom) = (self._ratio_of(one, numbers) for one in (self, self.control))  # type: ignore[arg-type]
            return statistics.contributions([own, Ratio(-top, bottom)])

        pieces = self._pieces(self.data.sizes["edge"])
        sizes = np.concatenate([abs(terms(some)).sum(0) for some in pieces])
        tested = np.argsort(-sizes, kind="stable")[:_STRONG]
        return pd.Series(statistics.familywise_p(terms(tested), self.seed), tested)

    @property
    def verdict(self) -> str:
        """A sentence on whether any edge matters more in the stories than in the control."""
        if self.why_uncontrolled:
            return self.why_uncontrolled
        if self.data.sizes["block"] < MIN_GROUPS_TO_FLIP:
            return f"Not tested against the control: that needs {MIN_GROUPS_TO_FLIP} scenarios."
        table = self.rows(self._p_values.index[self._p_values < ALPHA].to_numpy())
        if (found := table[table["is_specific"]].sort_values("specific", key=abs)).empty:
            return "No edge is shown to matter more in the stories than in the control."
        best = found.iloc[-1]
        return (
            f"The stories use {counted(len(found), 'edge')} more than twice as much as the control "
            f"does, allowing for the search. The clearest is {describe(*best[list(FIELDS)])}: "
            f"{best['score']:.2f} against {best['control']:.2f}."
        )

    def to_frame(self, *, per_pair: bool = False, k: int | None = None) -> pd.DataFrame:
        """The table of `edges`.

        Args:
            per_pair: Give each pair's exact effects of the verified edges instead.
            k: Give only so many of the strongest edges, which is much quicker in a large model.

        Returns:
            A pandas table.
        """
        if k is None or per_pair:
            return super().to_frame(per_pair=per_pair)
        check_count("k", k)
        return Table(self.rows(self.ranking[:k]))

    def _table(self) -> pd.DataFrame:
        return self.edges.copy()

    def _shown(self) -> pd.DataFrame:
        table = _without_negligible(self.rows(self.ranking[:10])).dropna(axis=1, how="all")
        return table.filter([*FIELDS, "score", "low", "high", "exact", "control"])

    def headline(self) -> list[str]:
        lines = [self.subtitle(), f"{len(self.ranking):,} edges were scored ({self.scale_name})."]
        if len(self.verified):
            table = _without_negligible(self.verified)
            wrong = int((table["score"] * table["exact"] < 0).sum())
            lines.append(
                f"The strongest {len(self.verified)} were also patched exactly. Their estimates "
                f"have a mean size of {self.verified['score'].abs().mean():.2f}, and are off by "
                f"{self.estimate_error:.2f} on average. The sign is wrong in {wrong or 'none'}."
            )
        return lines if self.why_uncontrolled else [*lines, self.verdict]

    def _behaviour_warnings(self) -> list[str]:
        doubts, graph = super()._behaviour_warnings(), self.graph
        # With infinitely many steps, the edges that leave the embedding add up to the gap.
        numbers = np.add.outer(np.arange(len(graph.spans)) * graph.per_span, graph.starts).ravel()
        total = statistics.point([self._ratio_of(self, numbers)]).sum()
        if self.can_normalize and abs(total - 1) > 0.25:
            doubts.append(
                f"The estimates are rough: the edges from the embedding add up to {total:.2f} of "
                "the gap, where exact ones would give 1. Raise gradient_steps."
            )
        if self.control is not None:
            doubts += [f"Control: {doubt}" for doubt in self.control.warnings()]
            doubts += [self.why_uncontrolled] if self.why_uncontrolled else []
        return doubts

    def _remarks(self) -> list[str]:
        notes = super()._remarks()
        if (blocks := self.data.sizes["block"]) < self.counted_groups:
            notes.append(f"To fit in memory, the scenarios are kept in {blocks} blocks.")
        return notes

    def take(self, keep: np.ndarray | list[int], parts: Mapping[str, Self] | None) -> Self:
        taken = super().take(keep, parts)
        blocks = np.unique(taken.data["block_of"])
        if np.isin(self.data["block_of"], blocks).sum() > len(taken.pairs):
            raise TomlensError(
                "Edges' scores are kept for whole scenarios, or blocks of them, and this would "
                "split one. Call find_circuit on each part of the pairs."
            )
        return type(self)(taken.data.sel(block=blocks), taken.items, self.record, parts)

    def _poolable(self, other: Self) -> xr.Dataset:
        raise TomlensError("Circuits do not add. Give find_circuit all the pairs in one call.")

    def _pair_parts(self) -> list[tuple[PairResult, dict[str, str]]]:
        """Only the exact effects are kept for each pair."""
        names = [describe(*edge) for edge in self.verified[list(FIELDS)].itertuples(index=False)]
        data = self.data.drop_dims("block").assign_coords(verified=names)
        return [
            (type(self)(data if names else data.drop_dims("verified"), self.items, self.record), {})
        ]


def _without_negligible(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["score"].abs() >= NEGLIGIBLE * table["score"].abs().max()]


def rank_edges(scores: Float[np.ndarray, "block edge"], graph: Graph) -> Numbers:
    """The numbers of a graph's edges, by the size of their summed scores."""
    order = np.argsort(-abs(scores.sum(0, dtype=float)), kind="stable")
    return order[graph.is_edge[order]]
