"""The explorer's computations, each kept for as long as the model cannot have changed."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tomlens.app.explorer.choice import ATTENDING, REPLY_TOKENS, Choice, Head
from tomlens.app.scripts import Call, belief_label
from tomlens.engine.adapter import Model
from tomlens.engine.columns import choose_columns
from tomlens.engine.experiment import Experiment
from tomlens.engine.fast.stems import Stems
from tomlens.engine.prompt_format import Format
from tomlens.errors import TomlensError
from tomlens.evaluation.accuracy import evaluate
from tomlens.patching.heads import random_sets, resolve_head
from tomlens.patching.inspection import activations
from tomlens.patching.sweeps import patch
from tomlens.probes.fitting import probe
from tomlens.results.edits import Edits
from tomlens.results.evaluation import Evaluation
from tomlens.results.probes import Probes
from tomlens.results.sweep import Sweep
from tomlens.steering.generation import generate
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.views import statements

T = TypeVar("T")


class Session:
    def __init__(
        self, model: Model, pairs: Any, probes: Probes | None, format: Format | None, seed: int
    ) -> None:
        self.model, self.seed, self.options = model, seed, {"format": format}
        self.pairs: list[Pair] = check_pairs(pairs)
        if not isinstance(probes, Probes | None):
            raise TomlensError("probes must be a result of tomlens.probe. Or leave it out.")
        self._probes = probes
        experiment = Experiment(model, format=format, engine="auto", progress=False, seed=seed)
        self.adapter, self.encoder = experiment.adapter, experiment.encoder
        self.encoded = self.encoder.pairs(self.pairs)
        self.stems: Stems = {}
        self._kept: dict[Hashable, Any] = {}

    def forget(self) -> None:
        self.stems.clear()
        self._kept.clear()

    @property
    def spans(self) -> list[str]:
        """None where the pairs name different ones."""
        try:
            return [str(name) for name in choose_columns(self.encoded, "spans").names[:-1]]
        except TomlensError:
            return []

    def sweep(self, choice: Choice) -> Sweep:
        call = Call(patch, {"site": choice.site, "at": choice.at, "seed": self.seed})
        return self._once(
            ("sweep", choice.site, choice.at), lambda: call(self.model, self.pairs, **self.options)
        )

    def attention(self, choice: Choice) -> Any:
        """From the last token, over side and key."""
        if not choice.head or choice.site not in ATTENDING:
            return None
        (layer, head), pair = choice.head, [self.pairs[choice.pair]]
        found = activations(self.model, pair, "pattern", layers=layer, format=self.encoder.format)
        return found.values[0, :, 0, head]

    def probes(self, site: str) -> Probes:
        if self._probes is not None and self._probes.record["arguments"]["site"] == site:
            return self._probes
        call = self._probing(site)
        return self._once(("probes", site), lambda: call(self.model, statements(self.pairs)))

    def probing(self, site: str) -> str:
        if self._probes is not None and self._probes.record["arguments"]["site"] == site:
            return "# with the probes that you gave"
        call = self._probing(site).python("model", "tomlens.stories.statements(pairs)")
        return f"probes = {call}"

    def edits(self, choice: Choice, heads: tuple[Head, ...]) -> Edits:
        if choice.action == "ablate":
            return choice.edit(heads)
        steering = self._once(
            ("steering", choice.site, choice.at, heads),
            lambda: choice.edit(self.model, self.pairs, heads, **self.options),
        )
        return choice.strength * steering

    def other_heads(self, choice: Choice) -> tuple[Head, ...]:
        """As many, from the same layers. None where the layers have no others."""
        chosen = [
            resolve_head(h, None, self.adapter)._replace(site=choice.site) for h in choice.heads
        ]
        try:
            (drawn,) = random_sets(chosen, self.adapter, 1, self.seed)
        except TomlensError:
            return ()
        return tuple((head.layer, head.head) for head in drawn)

    def probabilities(self, edits: Edits | None) -> Evaluation:
        call = Call(evaluate, {"metric": "probability", "controls": False, "seed": self.seed})
        return self._under(
            edits, "scores", lambda: call(self.model, self.pairs, edits=edits, **self.options)
        )

    def replies(self, choice: Choice, edits: Edits | None) -> list[str]:
        pair, spans = self.pairs[choice.pair], self.pairs if choice.is_at_span else None
        call = Call(generate, {"max_new_tokens": REPLY_TOKENS, "pairs": spans, **self.options})
        return self._under(
            edits,
            ("reply", choice.pair),
            lambda: call(self.model, [pair.clean, pair.corrupt], edits=edits),
        )

    def _probing(self, site: str) -> Call:
        target = belief_label(self.pairs)
        return Call(probe, {"target": target, "site": site, "seed": self.seed, **self.options})

    def _under(self, edits: Edits | None, key: Hashable, compute: Callable[[], T]) -> T:
        return self._once(key, compute) if edits is None else compute()

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]
