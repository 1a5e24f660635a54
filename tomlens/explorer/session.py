"""The computations behind the explorer (`tomlens.explore`), and the Python that repeats them.

The explorer is a notebook widget. It shows a patching *sweep* over pairs of a clean and a corrupt
prompt, and lets the user inspect its cells and ablate or steer heads. `widget.py` passes the state
of the controls to a `Session` as a `Choice`. Most of the work is done through a `Call` of a public
tomlens function, which can be both run and printed as code. A *site* is a kind of activation, such
as "head", a *span* is a named part of the prompts, and a *side* is the clean or the corrupt prompt.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tomlens.edits.base import Edits
from tomlens.engine.fast.prefix_cache import PrefixCache
from tomlens.engine.model.identity import check_fitted_on
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import Engine
from tomlens.engine.run.progress import ProgressCallback
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, counted
from tomlens.explorer.choice import SITES_WITH_PATTERN, Choice, Head
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.patching.heads import random_sets, resolve_head
from tomlens.methods.patching.inspection import activations
from tomlens.methods.patching.patch import patch
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes.probe import probe
from tomlens.methods.probes.result import Probes
from tomlens.methods.steering.generate import generate
from tomlens.reporting.calls import Call, write_keywords
from tomlens.reporting.pairs import belief_label
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.views import statements

REPLY_TOKENS = 12


class Session:
    """One explorer's model and pairs, with a method for each thing that the screen shows.

    Results that no edit affects are cached, until the model may have changed.

    Attributes:
        options: The keyword arguments that every call gets, and that its Python shows.
        encoded: The pairs as tokens.
    """

    def __init__(
        self,
        model: Model,
        pairs: Any,
        probes: Probes | None,
        format: Format | None,
        engine: str,
        seed: int,
    ) -> None:
        self.model, self.seed = model, seed
        self.options: dict[str, Any] = {"format": format}
        self.options |= {} if engine == "auto" else {"engine": engine}
        self.pairs: list[Pair] = check_pairs(pairs)
        if not isinstance(probes, Probes | None):
            raise TomlensError("probes must be a result of tomlens.probe. Or leave it out.")
        self._probes = probes
        experiment = Experiment(model, format=format, engine=engine, progress=False, seed=seed)
        if probes is not None:
            check_fitted_on(experiment.view, [probes.record["fitted_on"]], "These probes were")
        self.view, self.encoder = experiment.view, experiment.encoder
        self.encoded = self.encoder.pairs(self.pairs)
        # The prompts' keys and values, kept so that a new edit need not run whole prompts again.
        self._prefix_cache: PrefixCache = {}
        # Options that every call gets, but that the Python on the screen does not show.
        self._hidden: dict[str, Any] = {"engine": Engine(engine, self._prefix_cache)}
        self._results: dict[Hashable, Any] = {}

    def report_progress_to(self, callback: ProgressCallback) -> None:
        """Have every later call report its progress to this function."""
        self._hidden["progress"] = callback

    def clear_caches(self) -> None:
        """Forget all that was computed, since the model may have changed."""
        self._prefix_cache.clear()
        self._results.clear()

    @property
    def spans(self) -> list[str]:
        """The names of the spans, or an empty list if the pairs name different ones."""
        try:
            # The last column is the last token, and no span.
            return [str(name) for name in choose_columns(self.encoded, "spans").names[:-1]]
        except TomlensError:
            return []

    def sweep(self, choice: Choice) -> Sweep:
        """The patching sweep at the chosen site and positions."""
        key = "sweep", choice.site, choice.at
        return self._cached(key, self._patch_call(choice), self.pairs)

    def attention(self, choice: Choice) -> Any:
        """The clicked head's attention from the last token, as [side, key], or None."""
        if not choice.head or choice.site not in SITES_WITH_PATTERN:
            return None
        (layer, head), pair = choice.head, [self.pairs[choice.pair]]
        options = self.options | self._hidden
        return activations(self.model, pair, "pattern", layers=layer, **options).values[
            0, :, 0, head
        ]

    def probes(self, site: str) -> Probes:
        """The user's linear probes if they are of this site, or else ones fitted on the pairs.

        For that, the pairs are first turned into labelled statements.
        """
        if given := self._given_probes(site):
            return given
        return self._cached(("probes", site), self._probe_call(site), statements(self.pairs))

    def edits(self, choice: Choice, heads: tuple[Head, ...]) -> Edits:
        """The chosen ablation or steering at the chosen strength, for these heads."""
        if choice.action == "ablate":
            return choice.edit(heads)
        key = "steering", choice.site, choice.at, heads
        steering = self._cached(key, choice.edit, self.pairs, heads, **self.options)
        if heads == choice.heads and not any(push.sigma for push in steering.pushes):
            raise TomlensError(
                f"These heads are the same in clean and corrupt at {choice.at!r}, so there is "
                "nothing to steer along. Choose a later place, or other heads."
            )
        return choice.strength * steering

    def random_heads(self, choice: Choice) -> tuple[Head, ...]:
        """As many other heads from the same layers, as a control. Empty if there are too few."""
        chosen = [resolve_head(h, None, self.view)._replace(site=choice.site) for h in choice.heads]
        try:
            (drawn,) = random_sets(chosen, self.view, 1, self.seed)
        except TomlensError:
            return ()
        others = tuple((head.layer, head.head) for head in drawn)
        return others if set(others).isdisjoint(choice.heads) else ()

    def probabilities(self, edits: Edits | None) -> dict[str, dict[str, np.ndarray]]:
        """For each side, the probability of every pair's "answer" and "foil", under these edits."""
        call = self._evaluate_call()
        data = self._cached("scores", call, self.pairs, edits=edits).data
        answers = {side: data[side].values.astype(float) for side in ("clean", "corrupt")}
        foils = {side: p * np.exp(-data[f"{side}_margin"].values) for side, p in answers.items()}
        # The margin is over equally many words of both, so unequal foils need a run of their own.
        if any(pair.clean.item.compared for pair in self.encoded):
            turned = [replace(pair, answer=pair.foil, foil=pair.answer) for pair in self.pairs]
            data = self._cached("foils", call, turned, edits=edits).data
            foils = {side: data[side].values.astype(float) for side in answers}
        return {side: {"answer": answers[side], "foil": foils[side]} for side in answers}

    def replies(self, choice: Choice, edits: Edits | None) -> list[str]:
        """The model's replies to the chosen pair's clean and corrupt prompts, under these edits."""
        pair, spans = self.pairs[choice.pair], self.pairs if choice.is_at_span else None
        key, texts = ("reply", choice.pair), [pair.clean, pair.corrupt]
        return self._cached(key, self._generate_call(), texts, edits=edits, pairs=spans)

    def python(self, choice: Choice, has_probe: bool) -> str:
        """A program that repeats what is on the screen."""
        pair = f"pairs[{choice.pair}]"
        lines = [
            f"# model and pairs are what you gave to explore: {counted(len(self.pairs), 'pair')}.",
            f"sweep = {self._patch_call(choice).python('model', 'pairs')}",
            "sweep.plot().show()",
        ]
        if choice.cell:
            lines += ["", f"patched = sweep.scores[:, {', '.join(map(str, choice.cell))}]"]
            lines += ["print((patched - sweep.corrupt).values)  # the change in each pair"]
        if (head := choice.head) and choice.site in SITES_WITH_PATTERN:
            options = write_keywords(**self.options)
            lines += [f"tomlens.show_attention(model, {pair}, {head}{options}).show()"]
        if head and has_probe:
            fit = self._probe_call(choice.site).python("model", "tomlens.stories.statements(pairs)")
            is_given = self._given_probes(choice.site)
            lines += ["# with your probes" if is_given else f"probes = {fit}"]
            lines += [f"print(probes.accuracy.sel(layer={head[0]}, head={head[1]}))"]
        return "\n".join(lines + (self._editing_python(choice, pair) if choice.heads else []))

    def _editing_python(self, choice: Choice, pair: str) -> list[str]:
        """The lines that compare the unedited model, the edit, and its random control."""

        def edit(heads: tuple[Head, ...]) -> str:
            if choice.action == "ablate":
                return choice.edit.python(str(list(heads)))
            call = choice.edit.python("model", "pairs", str(list(heads)), **self.options)
            return f"{choice.strength:g} * {call}"

        runs = {"edited": choice.heads, "random heads": self.random_heads(choice)}
        texts = f"[{pair}.clean, {pair}.corrupt]"
        spans = ["pairs=pairs"] if choice.is_at_span else []
        return [
            "",
            "runs = {'unedited': None}",
            *(f"runs[{name!r}] = {edit(heads)}" for name, heads in runs.items() if heads),
            "for name, edits in runs.items():",
            f"    found = {self._evaluate_call().python('model', 'pairs', 'edits=edits')}",
            f"    replies = {self._generate_call().python('model', texts, 'edits=edits', *spans)}",
            "    print(name, found.clean.mean().item(), found.corrupt.mean().item(), replies)",
        ]

    def _given_probes(self, site: str) -> Probes | None:
        is_fit = self._probes is not None and self._probes.record["arguments"]["site"] == site
        return self._probes if is_fit else None

    def _patch_call(self, choice: Choice) -> Call:
        return Call(patch, {"site": choice.site, "at": choice.at, "seed": self.seed} | self.options)

    def _evaluate_call(self) -> Call:
        options = {"metric": "probability", "controls": False, "seed": self.seed}
        return Call(evaluate, options | self.options)

    def _generate_call(self) -> Call:
        return Call(generate, {"max_new_tokens": REPLY_TOKENS} | self.options)

    def _probe_call(self, site: str) -> Call:
        target = belief_label(self.pairs)
        return Call(probe, {"target": target, "site": site, "seed": self.seed, **self.options})

    def _cached(self, key: Hashable, call: Call, *inputs: Any, **options: Any) -> Any:
        """Make a call on the model, once for each key. A call with edits is made every time."""
        is_plain = options.get("edits") is None
        if is_plain and key in self._results:
            return self._results[key]
        result = call(self.model, *inputs, **options | self._hidden)
        if is_plain:
            self._results[key] = result
        return result
