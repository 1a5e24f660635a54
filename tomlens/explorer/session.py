"""The explorer's calls: made, kept while the model cannot have changed, and written as Python."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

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
from tomlens.explorer.choice import ATTENDING, Choice, Head
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.evaluation.results.evaluation import Evaluation
from tomlens.methods.patching.heads import random_sets, resolve_head
from tomlens.methods.patching.inspection import activations
from tomlens.methods.patching.patch import patch
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes.probe import probe
from tomlens.methods.probes.result import Probes
from tomlens.methods.steering.generate import generate
from tomlens.reporting.calls import Call, belief_label, keywords
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.views import statements

T = TypeVar("T")
REPLY_TOKENS = 12


class Session:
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
        self._prefix_cache: PrefixCache = {}
        # What the calls are made with, beside the options that their Python shows.
        self._hidden: dict[str, Any] = {"engine": Engine(engine, self._prefix_cache)}
        self._kept: dict[Hashable, Any] = {}

    def report_progress_to(self, callback: ProgressCallback) -> None:
        self._hidden["progress"] = callback

    def forget(self) -> None:
        self._prefix_cache.clear()
        self._kept.clear()

    @property
    def spans(self) -> list[str]:
        """None where the pairs name different ones."""
        try:
            return [str(name) for name in choose_columns(self.encoded, "spans").names[:-1]]
        except TomlensError:
            return []

    def sweep(self, choice: Choice) -> Sweep:
        call = self._sweeping(choice)
        return self._once(
            ("sweep", choice.site, choice.at), lambda: call(self.model, self.pairs, **self._hidden)
        )

    def attention(self, choice: Choice) -> Any:
        """From the last token, over side and key."""
        if not choice.head or choice.site not in ATTENDING:
            return None
        (layer, head), pair = choice.head, [self.pairs[choice.pair]]
        found = activations(
            self.model, pair, "pattern", layers=layer, **self.options | self._hidden
        )
        return found.values[0, :, 0, head]

    def probes(self, site: str) -> Probes:
        if given := self._given_probes(site):
            return given
        call = self._probing(site)
        return self._once(
            ("probes", site), lambda: call(self.model, statements(self.pairs), **self._hidden)
        )

    def edits(self, choice: Choice, heads: tuple[Head, ...]) -> Edits:
        if choice.action == "ablate":
            return choice.edit(heads)
        steering = self._once(
            ("steering", choice.site, choice.at, heads),
            lambda: choice.edit(self.model, self.pairs, heads, **self.options | self._hidden),
        )
        if heads == choice.heads and not any(push.sigma for push in steering.pushes):
            raise TomlensError(
                f"These heads are the same in clean and corrupt at {choice.at!r}, so there is "
                "nothing to steer along. Choose a later place, or other heads."
            )
        return choice.strength * steering

    def other_heads(self, choice: Choice) -> tuple[Head, ...]:
        """As many, from the same layers. None where a layer has too few others."""
        chosen = [resolve_head(h, None, self.view)._replace(site=choice.site) for h in choice.heads]
        try:
            (drawn,) = random_sets(chosen, self.view, 1, self.seed)
        except TomlensError:
            return ()
        others = tuple((head.layer, head.head) for head in drawn)
        return others if set(others).isdisjoint(choice.heads) else ()

    def probabilities(self, edits: Edits | None) -> Evaluation:
        call = self._scoring()
        return self._under(
            edits, "scores", lambda: call(self.model, self.pairs, edits=edits, **self._hidden)
        )

    def replies(self, choice: Choice, edits: Edits | None) -> list[str]:
        pair, spans = self.pairs[choice.pair], self.pairs if choice.is_at_span else None
        call = self._replying()
        return self._under(
            edits,
            ("reply", choice.pair),
            lambda: call(
                self.model, [pair.clean, pair.corrupt], edits=edits, pairs=spans, **self._hidden
            ),
        )

    def python(self, choice: Choice, has_probe: bool) -> str:
        pair = f"pairs[{choice.pair}]"
        lines = [
            f"# model and pairs are what you gave to explore: {counted(len(self.pairs), 'pair')}.",
            f"sweep = {self._sweeping(choice).python('model', 'pairs')}",
            "sweep.plot().show()",
        ]
        if choice.cell:
            lines += ["", f"patched = sweep.scores[:, {', '.join(map(str, choice.cell))}]"]
            lines += ["print((patched - sweep.corrupt).values)  # the change in each pair"]
        if (head := choice.head) and choice.site in ATTENDING:
            lines += [
                f"tomlens.show_attention(model, {pair}, {head}{keywords(**self.options)}).show()"
            ]
        if head and has_probe:
            fit = self._probing(choice.site).python("model", "tomlens.stories.statements(pairs)")
            lines += [
                "# with your probes" if self._given_probes(choice.site) else f"probes = {fit}"
            ]
            lines += [f"print(probes.accuracy.sel(layer={head[0]}, head={head[1]}))"]
        return "\n".join(lines + (self._editing_python(choice, pair) if choice.heads else []))

    def _editing_python(self, choice: Choice, pair: str) -> list[str]:
        def edit(heads: tuple[Head, ...]) -> str:
            if choice.action == "ablate":
                return choice.edit.python(str(list(heads)))
            call = choice.edit.python("model", "pairs", str(list(heads)), **self.options)
            return f"{choice.strength:g} * {call}"

        runs = {"edited": choice.heads, "random heads": self.other_heads(choice)}
        texts, spans = f"[{pair}.clean, {pair}.corrupt]", ["pairs=pairs"] * choice.is_at_span
        return [
            "",
            "runs = {'unedited': None}",
            *(f"runs[{name!r}] = {edit(heads)}" for name, heads in runs.items() if heads),
            "for name, edits in runs.items():",
            f"    found = {self._scoring().python('model', 'pairs', 'edits=edits')}",
            f"    replies = {self._replying().python('model', texts, 'edits=edits', *spans)}",
            "    print(name, found.clean.mean().item(), found.corrupt.mean().item(), replies)",
        ]

    def _given_probes(self, site: str) -> Probes | None:
        is_fit = self._probes is not None and self._probes.record["arguments"]["site"] == site
        return self._probes if is_fit else None

    def _sweeping(self, choice: Choice) -> Call:
        return Call(patch, {"site": choice.site, "at": choice.at, "seed": self.seed} | self.options)

    def _scoring(self) -> Call:
        options = {"metric": "probability", "controls": False, "seed": self.seed}
        return Call(evaluate, options | self.options)

    def _replying(self) -> Call:
        return Call(generate, {"max_new_tokens": REPLY_TOKENS} | self.options)

    def _probing(self, site: str) -> Call:
        target = belief_label(self.pairs)
        return Call(probe, {"target": target, "site": site, "seed": self.seed, **self.options})

    def _under(self, edits: Edits | None, key: Hashable, compute: Callable[[], T]) -> T:
        return self._once(key, compute) if edits is None else compute()

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]
