"""`Controls`, the result of `costom.controls`, which compares CoSToM with simpler alternatives.

CoSToM trains an adapter so that a model can answer on a dialogue from its hidden states, passed in
place of the text (the *bridge*). Each method compared is an *arm*, and has one *run* for each seed;
`../controls.py` defines them. Arms are scored on questions about the speakers' mental states, and
on *offers*, where the model picks the right one of three trades. The *scaffold* is a prompt to
consider the partner first. *Reliance* on it is the score on offers with it, minus the *neutral*
score without it.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from tomlens.errors import check_choice, counted
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.breakdown import Breakdown, shared_notes
from tomlens.results.record import Record
from tomlens.results.result import Result
from tomlens.results.statistics import MIN_GROUPS_TO_FLIP, NOTHING, Estimate, from_draws
from tomlens.studies.costom.results.replies import DialogueResult

ARMS = (
    ZERO_SHOT := "zero-shot",
    PROMPTED := "prompted",
    STEERING := "vector steering",
    UNTUNED := "untuned bridge",
    COSTOM := "CoSToM",
    DIRECT := "CoSToM, direct",
    RANDOM := "random layers",
    MID_DEPTH := "mid-depth",
    NO_BRIDGE := "no bridge",
    EVERY_BLOCK := "LoRA on every block",
    DECODER := "decoder tuning",
    SHUFFLED := "shuffled labels",
)
# These arms are also tested with the scaffold, the prompt to consider the partner.
ALSO_SCAFFOLDED = (ZERO_SHOT, STEERING, UNTUNED, COSTOM, DIRECT)
STATES, OFFERS, SCAFFOLDED = "mental states", "offers", "scaffolded offers"
RELIANCE, PERPLEXITY = "reliance on the scaffold", "perplexity"
TEST, ORDINARY = "test", "ordinary text"
# A value as it was observed, and then draws from its sampling distribution.
Draws = Float[np.ndarray, " draw"]


class ControlsArguments(TypedDict):
    """The stored arguments of `costom.controls`. `train` is a hash of the training dialogues."""

    layer: int | None
    into: int
    steps: int
    rank: int
    lora_alpha: float
    dropout: float
    learning_rate: float
    patience: int
    train: str
    n_train: int
    judge: str | None


class Controls(DialogueResult):
    """The scores of CoSToM and of each control (an "arm"), on every test set and measure.

    Intervals cover the sampling of conversations, which is the same for all arms, and of each arm's
    trainings.
    """

    kind = "controls"
    record: Record[ControlsArguments]

    def difference(
        self, arm: str, baseline: str = ZERO_SHOT, measure: str = OFFERS, on: str = TEST
    ) -> Estimate:
        """One arm's score minus another's, paired by conversation.

        Args:
            arm: An arm's name, such as "CoSToM".
            baseline: The arm to subtract.
            measure: "mental states", "offers", "scaffolded offers", "reliance on the scaffold",
                "perplexity", or one of a judge's criteria.
            on: The name of a test set. Perplexity is always on ordinary text.

        Returns:
            The difference, with its 95% interval.
        """
        on = ORDINARY if measure == PERPLEXITY else on
        check_choice("set", on, dict.fromkeys(name for name, _ in self._draws))
        check_choice("measure", measure, [m for name, m in self._draws if name == on])
        arms = self._draws[on, measure]
        for name in (arm, baseline):
            check_choice("arm", name, arms)
        return self._estimate(arms[arm] - arms[baseline], measure, on, True)

    @property
    def verdict(self) -> str:
        """Sentences on whether CoSToM beats its controls, and acts on mental states unprompted."""
        if (groups := self.counted_groups) < MIN_GROUPS_TO_FLIP:
            return (
                f"Not tested: it takes {MIN_GROUPS_TO_FLIP} conversations, and there are {groups}."
            )
        sentences = [
            self._against(ZERO_SHOT, "The tuned bridge", "zero-shot"),
            self._against(SHUFFLED, "Training on true labels", "shuffled ones"),
            self._against(RANDOM, "Tracing", "random layers"),
        ]
        if (TEST, RELIANCE) in self._draws:
            neutral, reliance = (self.difference(COSTOM, measure=m) for m in (OFFERS, RELIANCE))
            is_shown = neutral.low > 0 and reliance.high < 0
            if SHUFFLED in self._draws[TEST, OFFERS]:
                # Training on any labels can shift which offer the model likes.
                is_shown &= self.difference(COSTOM, SHUFFLED).low > 0
            holds = "acts" if is_shown else "is not shown to act"
            sentences.append(
                f"The tuned model {holds} on mental states with no scaffold: neutral offers change "
                f"by {neutral:+.2f}, and reliance on the scaffold by {reliance:+.2f}."
            )
        return " ".join(filter(None, sentences))

    def plot(self) -> Figure:
        """A forest plot of each arm's scores."""
        title = Title("Alignment and its controls", [*self.headline(), *self.notes])
        table = self.forest_rows()
        is_other = ~table["set"].isin([TEST, ORDINARY])
        # Out of distribution, only the arms that say whether anything carries over.
        is_shown = ~is_other | table["name"].isin([ZERO_SHOT, COSTOM, RANDOM])
        return forest({"": table[is_shown]}, title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {name: one.forest_rows().query("set == @TEST") for name, one in results.items()}
        return forest(series, Title("Alignment and its controls", shared_notes(results)))

    def _against(self, arm: str, subject: str, other: str) -> str:
        """A sentence on how CoSToM fares against one arm. It is empty if that was not run."""
        found = []
        for measure in (STATES, OFFERS):
            if arm in self._draws.get((TEST, measure), ()):
                gain = self.difference(COSTOM, arm, measure)
                word = "beat" if gain.low > 0 else "lost to" if gain.high < 0 else "did not beat"
                found.append(f"{word} {other} on {measure} ({gain:+.2f})")
        return f"{subject} {', and '.join(found)}." if found else ""

    @cached_property
    def _draws(self) -> dict[tuple[str, str], dict[str, Draws]]:
        """For each test set and measure, the draws of each arm that has it."""
        data, found = self.data, {}
        for name in dict.fromkeys(data["set"].values.tolist()):
            part = data.isel(dialogue=data["set"].values == name)
            for measure in data["measure"].values.tolist():
                hits, asked = (part[v].sel(measure=measure).values for v in ("hits", "asked"))
                if asked.any() and (arms := self._by_arm(hits, asked, part["group"].values)):
                    found[name, measure] = arms
            if scaffolded := found.get((name, SCAFFOLDED)):
                neutral = found[name, OFFERS]
                found[name, RELIANCE] = {arm: d - neutral[arm] for arm, d in scaffolded.items()}
        tokens = data["tokens"].values
        losses = self._by_arm(data["loss"].values, tokens, np.arange(len(tokens)))
        return found | {(ORDINARY, PERPLEXITY): {arm: np.exp(d) for arm, d in losses.items()}}

    def _by_arm(
        self, sums: Float[np.ndarray, "run item"], counts: np.ndarray, groups: np.ndarray
    ) -> dict[str, Draws]:
        """For each arm, draws of its score, which is the total of `sums` over that of `counts`.

        The draws reflect the sampling both of `groups`, such as conversations, and of its runs.
        """
        totals = statistics.group_sums(sums.T, groups), statistics.group_sums(counts, groups)
        weights = statistics.leave_outs(len(totals[1]), self.seed)
        by_run = statistics.weighted([statistics.Ratio(*totals)], weights)
        drawn, found = statistics.as_draws(by_run, self.seed), {}
        for number, arm in enumerate(ARMS):
            own = self.data["arm"].values == arm
            if own.any() and not np.isnan(scores := by_run[0, own]).any():
                found[arm] = drawn[:, own].mean(1)
                if len(scores) > 1:
                    trainings = statistics.leave_outs(len(scores), self.seed)
                    means = trainings @ scores / trainings.sum(1)
                    found[arm] += statistics.as_draws(means, [self.seed, number]) - means[0]
        return found

    def _estimate(self, draws: Draws, measure: str, on: str, is_difference: bool) -> Estimate:
        """The interval from some draws, within the limits of its measure."""
        if measure == PERPLEXITY:
            return from_draws(draws)
        # Reliance is itself a difference of two shares.
        low = -1 if measure == RELIANCE else 0
        limits = (low - 1, 1 - low) if is_difference else (low, 1)
        estimate = from_draws(draws)
        # A dialogue has dozens of questions on mental states, so their interval needs no widening
        # for unseen outcomes. It has only one or two offers.
        if measure == STATES and estimate.high - estimate.low > statistics.FLOAT32_NOISE:
            return Estimate(*np.clip(estimate, *limits).tolist())
        groups = len(set(self.groups[self.data["set"].values == on]))
        return statistics.within(estimate, groups, limits)

    def _table(self) -> pd.DataFrame:
        modes = dict(zip(self.data["arm"].values, self.data["mode"].values.tolist(), strict=True))
        rows = []
        for (on, measure), arms in self._draws.items():
            for arm, drawn in arms.items():
                lead = NOTHING if arm == COSTOM else self.difference(COSTOM, arm, measure, on)
                gain = NOTHING if arm == ZERO_SHOT else self.difference(arm, ZERO_SHOT, measure, on)
                value = self._estimate(drawn, measure, on, False)
                rows.append((on, measure, arm, modes[arm], *value, *gain, *lead))
        columns = ["set", "measure", "arm", "mode", *Estimate._fields]
        columns += [name + end for name in ("gain", "costom_lead") for end in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=columns)

    def forest_rows(self) -> pd.DataFrame:
        """The scores as the table that `forest` draws."""
        table = self._table().query("measure != @SCAFFOLDED")
        units = {RELIANCE: "difference", PERPLEXITY: PERPLEXITY}
        return table.assign(
            section=table["measure"] + ": " + table["set"],
            unit=[units.get(measure, "share") for measure in table["measure"]],
            name=table["arm"],
            chance=np.where(table["measure"] == OFFERS, 1 / 3, np.nan),
        )

    def _shown(self) -> pd.DataFrame:
        table = self._table()
        table = table[table["set"].isin([TEST, ORDINARY]) & (table["measure"] != SCAFFOLDED)]
        texts = [f"{Estimate(*row)}" for row in table[list(Estimate._fields)].to_numpy()]
        table = table.assign(text=texts)
        wide = table.pivot(index=["arm", "mode"], columns="measure", values="text")
        wide = wide[list(dict.fromkeys(table["measure"]))].fillna("").rename_axis(columns=None)
        return wide.reset_index().sort_values("arm", key=lambda arms: arms.map(ARMS.index))

    def by(self, key: str | Sequence[str]) -> Breakdown[Self]:
        """Split the result on the test set. The other sets have other `meta`, and are left out.

        Args:
            key: A key of the dialogues' `meta`, or a list of keys.

        Returns:
            A result for each value of the key.
        """
        return Result.by(self.take(self.data["set"].values == TEST, None), key)

    @property
    def counted_groups(self) -> int:
        return len(set(self.groups[self.data["set"].values == TEST]))

    def _remarks(self) -> list[str]:
        notes, arms = super()._remarks(), self.data["arm"].values
        if (arms == COSTOM).sum() == 1:
            notes.append("With one seed, intervals leave out how much trainings differ.")
        blocks = self.data["blocks"].values
        if same := int((blocks[arms == RANDOM] == blocks[arms == COSTOM][0]).sum()):
            notes.append(f"{counted(same, 'draw')} of random layers hit the traced blocks.")
        return notes

    def headline(self) -> list[str]:
        arguments = self.record["arguments"]
        return [
            f"{self.record['model']}: layer {arguments['layer']}, up to {arguments['steps']} steps "
            f"on {arguments['n_train']} dialogues, tested on {self.counted_groups} conversations",
            self.verdict,
        ]
