"""What interchange, knockout and subspace search share: cases as tokens, a filter, top tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.scoring import pair_piece, score_jobs
from tomlens.engine.runners.jobs import Job, Pass, Positions
from tomlens.engine.runners.metrics import top_option, top_token
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError, check_choice, check_count, naming
from tomlens.methods.causal.results.interchange import SIDES
from tomlens.methods.causal.writes import names
from tomlens.results.statistics import share
from tomlens.stories.case import Case, CausalModel, check_cases
from tomlens.stories.items import group_labels, name_item

# Cases filtered at a time, between looks at whether enough have passed, or ever will.
_BATCH = 16
# The fewest cases that give a result, where no number is asked for.
LEAST = 2


class TooFewCases(TomlensError):
    """The model fails the task, so no experiment on it can be run."""

    def __init__(self, message: str, kept: int = 0, tried: int = 0) -> None:
        super().__init__(message)
        self.kept, self.tried = kept, tried


class Trial:
    """Cases, checked and tokenized: `clean` is the original. Nothing runs until `filter`."""

    def __init__(
        self,
        experiment: Experiment,
        cases: Iterable[Case],
        causal_model: CausalModel,
        variables: Sequence[str],
        hold: Sequence[str],
        candidates: Iterable[str] | None,
    ) -> None:
        self.experiment, self.cases = experiment, check_cases(cases)
        if not isinstance(causal_model, CausalModel):
            raise TomlensError(
                "Give the causal model as tomlens.CausalModel(variable=function, ...)."
            )
        is_many = isinstance(candidates, Iterable) and not isinstance(candidates, str)
        if candidates is not None and not is_many:
            raise TomlensError("candidates must be a list of words.")
        self.candidates = None if candidates is None else names("candidates", candidates)
        if both := set(variables) & set(hold):
            raise TomlensError(f"{min(both)!r} is in both variables and hold. Keep it in one.")
        self.encoded: list[TokenPair] = []
        # For each case: the first tokens of the predicted answer, and of the two prompts' own.
        self.targets: list[list[int]] = []
        for index, case in enumerate(self.cases):
            name = name_item(index, case)
            with naming(f"In {name}"):
                self._encode(case, name, causal_model, variables, hold)
        self.encoded = experiment.place(self.encoded)
        self.counts: dict[str, Any] = {"given": len(self.cases)}

    def filter(self, only: str | None, n: int | None, sides: int = 2) -> list[int]:
        """The first n cases whose first `sides` prompts the model answers correctly."""
        check_choice("value of only", only, ("correct", None))
        total = len(self.cases)
        if n is not None:
            check_count("n", n)
            if n > total:
                raise TomlensError(
                    f"n is {n}, but there are {total} cases. Lower it, or add cases."
                )
        if only is None:
            return list(range(n or total))
        right: list[np.ndarray] = []
        with self.experiment.loop.bar("filter", n or total, "cases") as bar:
            while (kept := sum(map(all, right))) < (n or total) and len(right) < total:
                if n and right and not _within_reach(right, total, n):
                    break
                batch = range(
                    len(right), min(total, len(right) + max(4, min(_BATCH, (n or total) - kept)))
                )
                tops = self.tops(batch, sides=sides)
                right += list(tops == self.words(np.array(self.targets)[batch, 1 : 1 + sides]))
                bar.update((sum(map(all, right)) if n else len(right)) - bar.n)
        passed = [index for index, answered in enumerate(right) if all(answered)]
        if len(passed) < (n or min(LEAST, total)):
            raise TooFewCases(
                f"Too few cases are left after the filter: the model is right on {len(passed)} of "
                f"the {len(right)} tried, and {n or min(LEAST, total)} are needed. Give more "
                "cases, a lower n or only=None, or use a model that can do the task.",
                len(passed),
                len(right),
            )
        accuracy = share(np.mean(right, axis=1), np.array(group_labels(self.cases[: len(right)])))
        self.counts |= {"tried": len(right), "passed": len(passed), "accuracy": list(accuracy)}
        return passed[:n]

    def tops(
        self,
        kept: Sequence[int],
        passes_of: Callable[[int], Sequence[Pass]] = lambda _: (),
        sides: int = 2,
        label: str = "",
        count: int = 0,
    ) -> np.ndarray:
        """The top word of each case's unpatched prompts, then of its `count` passes.

        `passes_of` is given a case's index among all cases.
        """

        def job(number: int) -> Job:
            case = self.encoded[kept[number]]
            unpatched = [Pass(prompt.item) for prompt in (case.clean, case.corrupt)[:sides]]
            return Job(case.clean.item, [*unpatched, *passes_of(kept[number])])

        metric = top_token if self.candidates is None else top_option
        pieces = [pair_piece(self.encoded[index], sides + count) for index in kept]
        tokens = np.stack(score_jobs(self.experiment, label, pieces, job, [metric]))[..., 0]
        return self.words(tokens.astype(int))

    def words(self, tokens: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(tokens, return_inverse=True)
        words = self.experiment.encoder.bare_words(distinct.tolist())
        return np.array(words, object)[index].reshape(tokens.shape)

    def data(self, kept: list[int], unpatched: np.ndarray, **tops: xr.DataArray) -> xr.Dataset:
        """Words are stored as numbers along the axis `word`."""
        targets = self.words(np.array(self.targets)[kept])
        named = tops | {
            "predicted": xr.DataArray(targets[:, 0], dims="case"),
            "answer": xr.DataArray(targets[:, 1:], {"side": list(SIDES)}, ("case", "side")),
            "unpatched": xr.DataArray(unpatched, {"side": list(SIDES)}, ("case", "side")),
        }
        words = np.array(
            sorted({word for array in named.values() for word in array.values.ravel()}), object
        )
        numbered = {n: a.copy(data=np.searchsorted(words, a.values)) for n, a in named.items()}
        groups = np.array(group_labels(self.cases))[kept]
        return xr.Dataset(
            numbered, {"case": kept, "group": ("case", groups), "word": words.tolist()}
        )

    def record(self, kept: list[int], notes: list[str], **arguments: Any) -> dict[str, Any]:
        record = self.experiment.record(
            [self.cases[n] for n in kept], {**arguments, "candidates": self.candidates}
        )
        metric = "top token" if self.candidates is None else "top candidate"
        return record | {"metric": metric, "counts": self.counts, "notes": notes}

    def _encode(
        self,
        case: Case,
        name: str,
        model: CausalModel,
        variables: Sequence[str],
        hold: Sequence[str],
    ) -> None:
        answers = [
            model.predict(case, variables, hold),
            *map(model.answer, (case.inputs, case.counterfactual_inputs)),
        ]
        if self.candidates is not None and (missing := set(answers) - set(self.candidates)):
            raise TomlensError(f"the answer {min(missing)!r} is not among the candidates. Add it.")
        words = list(dict.fromkeys([*answers, *(self.candidates or ())]))
        encoder = self.experiment.encoder
        firsts = dict(
            zip(words, encoder.first_tokens(case.original.rstrip(" "), words), strict=True)
        )
        seen: dict[str, str] = {}
        for word, start in zip(words, self.words(np.array(list(firsts.values()))), strict=True):
            if not start or seen.setdefault(start, word.strip().lower()) != word.strip().lower():
                raise TomlensError(
                    f"the answer {word!r} cannot be told from another by its first token, "
                    f"{start!r}. Choose words of one token."
                )
        options = tuple((token,) for token in dict.fromkeys(firsts.values()))

        def prompt(side: str) -> Prompt:
            """The encoder takes one range for a name, so each part of a span gets its own."""
            parts = [(name, part) for name, ranges in case.ranges(side).items() for part in ranges]
            numbered = {f"{name} ({n})": part for n, (name, part) in enumerate(parts)}
            found = encoder.prompt(getattr(case, side).rstrip(" "), numbered, is_scored=True)
            spans: dict[str, Positions] = {}
            for (name, _), positions in zip(parts, found.spans.values(), strict=True):
                spans[name] = tuple(sorted({*spans.get(name, ()), *positions}))
            return replace(found, item=replace(found.item, answers=options), spans=spans)

        self.encoded.append(TokenPair(prompt(SIDES[0]), prompt(SIDES[1]), name))
        self.targets.append([firsts[answer] for answer in answers])


def _within_reach(right: list[np.ndarray], total: int, n: int) -> bool:
    """Even at the top of the interval of the pass rate so far."""
    passed = np.array(list(map(all, right)))
    return passed.sum() + share(passed, np.arange(len(passed))).high * (total - len(passed)) >= n
