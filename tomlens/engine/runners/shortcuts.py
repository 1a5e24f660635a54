"""The check that finds out which of the batched runner's shortcuts are right on a model.

The batched runner (`batched.py`) runs many *passes* (runs of a prompt under patches) as one batch.
That is first compared with the reference runner, which makes one plain pass at a time. Each
*shortcut* (`Shortcuts` lists them) is then kept only if it changes nothing. The passes are a few
tokens long, and edit every *site*: each kind of activation, such as "resid" or "head".
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import ALL_HOOKS, SCORES
from tomlens.engine.model.hook_check import sample_tokens
from tomlens.engine.model.output_head import output_head, soft_capped
from tomlens.engine.model.view import Model, ModelView, SiteLayer, hooks_at
from tomlens.engine.runners.batched import BatchedRunner
from tomlens.engine.runners.batching import KEYED, Shortcuts, is_out_of_memory
from tomlens.engine.runners.jobs import Hide, Item, Job, Pass, Patch, PlacedEdits, Runner, TokenEdit
from tomlens.engine.runners.metrics import Readout, logit_diff
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.runners.rows import wrapped
from tomlens.engine.runners.sampling import Continuations

# For each model: the state that it was checked in, and what the check found.
_CHECKED: WeakKeyDictionary[Model, tuple[object, Shortcuts | None]] = WeakKeyDictionary()
_LENGTH = 6


def find_shortcuts(view: ModelView, narrowed: AbstractContextManager[None]) -> Shortcuts | None:
    """Return the shortcuts that are right on a model, or None if not even batching is.

    A user's hooks rule batching out, since they may expect whole texts, one at a time.
    The check runs once, and again when the model's modules, devices, dtype or processing change.
    It runs inside `narrowed`, which shortens any sliding window so that a few tokens pass its edge.
    """
    if view.has_user_hooks():
        return None
    state = (tuple(map(id, view.modules)), view.devices, view.describe())
    if view.model not in _CHECKED or _CHECKED[view.model][0] != state:
        found: list[Shortcuts | None] = []
        with view.adapted(()), view.inference(), narrowed, warnings.catch_warnings():
            # The check writes to every site, even those whose edits the model discards.
            warnings.filterwarnings("ignore", module="transformer_lens")
            _holds(lambda: found.append(_check(view)))
        _CHECKED[view.model] = state, found[0] if found else None
    return _CHECKED[view.model][1]


def _check(view: ModelView) -> Shortcuts | None:
    trial, found = _SamplePasses(view), Shortcuts()
    plain = BatchedRunner(view, found)
    if not _agree(view, trial.basic(plain), trial.basic(ReferenceRunner(view))):
        return None
    expected = trial.thorough(plain)

    def is_right(shortcuts: Shortcuts) -> bool:
        runner = BatchedRunner(view, shortcuts)
        return _holds(lambda: _agree(view, trial.thorough(runner), expected))

    is_linear = _holds(partial(_ends_with_unembedding, view))
    best = Shortcuts(True, is_linear, _cache_length(view), view.n_layers - 1)
    if is_right(best):
        return best
    for name in ("picks_positions", "picks_tokens", "cache_length"):
        tried = found._replace(**{name: getattr(best, name)})
        found = tried if tried != found and is_right(tried) else found
    # Where layers borrow the keys of earlier ones, as in Gemma-4, no row can join in between.
    low, high = 0, best.last_join
    while low < high:
        middle = (low + high + 1) // 2
        works = is_right(found._replace(last_join=middle))
        low, high = (middle, high) if works else (low, middle - 1)
    return found._replace(last_join=low)


class _SamplePasses:
    """The short passes of the check, and what a runner makes of them."""

    def __init__(self, view: ModelView) -> None:
        self._view, tokens = view, tuple(sample_tokens(view, 2 * _LENGTH))
        keys, last = _live_keys(view, tokens[:_LENGTH]), _LENGTH - 1
        inner = [key for key in keys if key[0] not in KEYED]
        edits = tuple(TokenEdit(*key, None, _weaken_every_other) for key in inner)
        placed = (PlacedEdits(edits, frozenset({1, last - 1}), True),)
        item = Item(tokens[:_LENGTH], ((0, 1), (1,)), placed)
        self._items = [replace(item, answers=()), Item(tokens[_LENGTH:])]

        def patched(keys: Sequence[SiteLayer], position: int, item: Item = item) -> Pass:
            new = (Hide((1,)) if site == SCORES else 0.1 for site, _ in keys)
            each = zip(keys, new, strict=True)
            return Pass(item, tuple(Patch(*key, None, (position,), one) for key, one in each))

        other = Item(tokens[_LENGTH:], item.answers)
        keyed = [key for key in keys if key[0] in KEYED]
        late = [Pass(item), patched(inner[-1:], last - 1), patched(inner, last - 2)]
        # Rows of different texts; and rows of one text, which start at its first token.
        self._basic = [[Pass(item), patched(inner, 2, other)], [*late[:2], patched(keyed, last)]]
        self._basic[1].append(patched(inner[-1:], 0))
        # Rows that start in the middle; and at the last token, one for each layer.
        short = replace(item, answers=((0,), (1,)))
        ladder = [patched([("resid", layer)], last, short) for layer in range(view.n_layers)]
        ladder += ladder[-1:] * 2  # enough late rows that it pays to let them join
        self._more = [[*late, patched(inner[-1:], last)], ladder]

    def basic(self, runner: Runner) -> list[np.ndarray]:
        """Return the scores of a few passes, which are quick enough for the reference runner."""
        return [self._scores(runner, passes) for passes in self._basic]

    def thorough(self, runner: Runner) -> list[np.ndarray]:
        """Return the scores of all passes, and the logits of a few steps of generation."""
        steps = _Steps([item.prompt for item in self._items], 3, ())
        runner.generate(self._items, steps, lambda _: None, lambda _: None)
        logits = np.stack([steps.logits[key] for key in sorted(steps.logits)])
        return [*(self._scores(runner, passes) for passes in self._basic + self._more), logits]

    def _scores(self, runner: Runner, passes: list[Pass]) -> np.ndarray:
        def centred(token: int, out: Readout) -> Float[Tensor, " batch"]:
            return out.logits[:, token] - out.logits.mean(1)

        vocab = self._view.cfg.d_vocab
        metrics = [partial(centred, token) for token in range(0, vocab, max(1, vocab // 8))]
        return runner.score([Job(passes[0].item, passes)], [logit_diff, *metrics], lambda _: 0)[0]


class _Steps(Continuations):
    """Continuations with fixed tokens, which keep their logits. The first prompt ends early."""

    def __init__(self, prompts: Sequence[tuple[int, ...]], length: int, stops: tuple[()]) -> None:
        super().__init__(prompts, length, stops)
        self.logits: dict[tuple[int, int], np.ndarray] = {}

    def extend(self, indices: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[bool]:
        for index, row in zip(indices, logits, strict=True):
            self.logits[index, len(self.tokens[index])] = (row - row.mean()).cpu().numpy()
            self.tokens[index].append(len(self.tokens[index]))
        return [len(self.tokens[n]) < self.max_new_tokens - (n == 0) for n in indices]


def _live_keys(view: ModelView, tokens: Sequence[int]) -> list[SiteLayer]:
    """Return each site with the first and the last layer in which its hook is called, by layer."""
    usable = [(s, n) for s in ALL_HOOKS for n in range(view.n_layers) if view.has_site(s, n)]
    layers = {site: list[int]() for site in ALL_HOOKS}
    with view.hooked(
        hooks_at(usable, lambda key, _: layers[key[0]].append(key[1])), must_fire=False
    ):
        view.run(view.indices([tokens]))
    keys = ((site, layer) for site, own in layers.items() for layer in own[:1] + own[-1:])
    return sorted(dict.fromkeys(keys), key=lambda key: key[1])


def _ends_with_unembedding(view: ModelView) -> bool:
    """Whether the model does nothing to its unembedding's output, but for a known soft cap.

    The output is replaced with a wide range of values, since a cap hardly shows on small ones.
    """
    head = output_head(view)
    inner = getattr(view.model.unembed, "original_component", None)
    if head.weight.is_meta or hasattr(inner, "base_layer"):  # offloaded, or with an adapter
        return False
    probe = torch.linspace(-100, 100, view.cfg.d_vocab)[None, None]
    with wrapped(view.model.unembed, lambda _, normed: probe.to(normed.device, copy=True)):
        logits = view.run(view.indices([[0]]))
    return torch.allclose(logits.float().cpu(), soft_capped(probe, head.soft_cap), atol=1e-4)


def _cache_length(view: ModelView) -> int:
    """Return the greatest length at which a cache can be right, or 0 if the model has none."""
    if not view.is_bridge:
        return 0
    rope = getattr(view.root.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # its frequencies change beyond this length
        return rope.get("original_max_position_embeddings", 0)
    return view.cfg.n_ctx


def _agree(view: ModelView, found: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return all(
        a.shape == b.shape and np.linalg.norm(a - b) <= view.tolerance / 2 * np.linalg.norm(b)
        for a, b in zip(found, expected, strict=True)
    )


def _holds(test: Callable[[], object]) -> bool:
    """Whether a test returns something true. A model may refuse a shortcut with any error."""
    try:
        return bool(test())
    except Exception as error:
        if is_out_of_memory(error):  # that may pass, so it must not be held against the model
            raise
        return False


def _weaken_every_other(values: Float[Tensor, "row *unit"]) -> Tensor:
    return values * (1 - torch.arange(values.shape[-1], device=values.device) % 2 / 2)
