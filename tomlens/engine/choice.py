"""Which runner serves a model, and the check that the fast one has to pass first."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tomlens.engine.adapter import Adapter, Model
from tomlens.engine.edits import Change, Copy, Edit, Hide, Item, Job, Pass, Placed, Runner
from tomlens.engine.fast.budget import is_out_of_memory
from tomlens.engine.fast.kernels import forced_kernel
from tomlens.engine.fast.parts import ARCHITECTURES
from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.metrics import Readout
from tomlens.engine.reference import ReferenceRunner
from tomlens.engine.sites import HOOKS, NEURON, SCORES
from tomlens.engine.survey import sample_tokens
from tomlens.engine.threads import turn
from tomlens.errors import TomlensError, warn

# For each model: the state that it was checked in, and what the check found wrong.
_checked: WeakKeyDictionary[Model, tuple[object, str | None]] = WeakKeyDictionary()


def choose_runner(adapter: Adapter, engine: str, obstacle: str | None = None) -> Runner:
    """`obstacle` is what the caller knows to stand in the fast runner's way."""
    adapter.check_model()
    if engine == "reference":
        return ReferenceRunner(adapter)
    with turn(adapter.model):
        obstacle = obstacle or _obstacle(adapter)
    if obstacle is None:
        return FastRunner(adapter)
    if engine == "fast":
        raise TomlensError(
            f"The fast engine cannot serve this model: {obstacle}. Use engine='reference'."
        )
    warn(f"Using the slower reference engine: {obstacle}.")
    return ReferenceRunner(adapter)


def _obstacle(adapter: Adapter) -> str | None:
    # A HookedTransformer built from a config names no architecture; the check decides.
    if adapter.architecture not in ARCHITECTURES and (adapter.is_bridge or adapter.architecture):
        return f"its architecture, {adapter.architecture}, is not one that the fast engine knows"
    if any(device.type == "meta" for device in adapter.devices):
        return "its layers are offloaded"
    if adapter.has_user_hooks():
        return "it has hooks of yours attached, and those expect whole sequences"
    if adapter.is_bridge:
        if hasattr(adapter.model.unembed.original_component, "base_layer"):
            return "its unembedding has an adapter"
        rope = getattr(adapter.model.original_model.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return "its rotary embedding changes with the length of the batch"

    # No copy of a weight outlives a call, so only a change of structure needs a new check.
    state = (tuple(map(id, adapter.modules)), adapter.describe())
    if adapter.model not in _checked or _checked[adapter.model][0] != state:
        _checked[adapter.model] = state, _disagreement(adapter)
    return _checked[adapter.model][1]


def _disagreement(adapter: Adapter) -> str | None:
    """Compare a sample of the logits of a few passes: with patches, a knockout and a mask."""
    vocab, length = adapter.cfg.d_vocab, min(6, adapter.cfg.n_ctx)
    tokens = sample_tokens(adapter, 2 * length)
    answers = ((0,), (1,))
    source = Item((tokens[0], *tokens[length + 1 :]), answers)
    target = Item(tuple(tokens[:length]), answers)
    late = tuple(range(length // 2, length))

    def copy(site: str, layer: int) -> Edit:
        return Edit(site, layer, 0 if adapter.heads(site) else None, late, Copy(source, late))

    inner = [site for site in HOOKS if not site.startswith("resid")]
    middle = adapter.n_layers // 2
    passes = [
        Pass(target, tuple(copy(site, middle) for site in inner)),
        Pass(target, (Edit("resid", middle, None, late[:1], Copy(source, late[:1])),)),
        Pass(target, (Edit(SCORES, 0, None, late, Hide((1,))),)),
        Pass(target),
    ]
    if middle in adapter.layers_with(NEURON):
        mask = Change(NEURON, middle, None, _zero_every_other)
        passes.append(Pass(replace(target, changes=(Placed((mask,), frozenset(late), False),))))

    def logit(token: int, out: Readout) -> Tensor:
        return out.logits[:, token]

    def logits(runner: Runner) -> np.ndarray:
        sample = [partial(logit, token) for token in range(0, vocab, max(1, vocab // 32))]
        return runner.score([Job(target, passes)], sample, lambda _: None)[0]

    forced_kernel()  # a wrong one is the user's fault, not the model's
    try:
        with _windows_of(adapter, length // 2):
            fast = logits(FastRunner(adapter))
            reference = logits(ReferenceRunner(adapter))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        # A passing fault must not be remembered as the model's.
        if is_out_of_memory(error):
            raise
        return f"its modules are not laid out as the fast engine expects ({error})"
    if not np.isfinite(reference).all():
        return "its logits are not finite, so the fast engine cannot be checked"
    # Only differences between logits matter, but rounding grows with their common offset.
    distance, spread = (
        np.linalg.norm(x - x.mean(1, keepdims=True)) for x in (fast - reference, reference)
    )
    rounding = torch.finfo(adapter.dtype).eps * np.linalg.norm(reference)
    # Sound runs differ by 6e-5 of the spread in float32 (Pythia), 3e-2 in bfloat16 (SmolLM2).
    tolerance = 1e-3 if adapter.dtype.itemsize >= 4 else 0.1
    if not distance <= tolerance * spread + rounding:
        return f"in a check, its logits differed from the reference's by {distance / spread:.2%}"
    return None


def _zero_every_other(values: Tensor) -> Tensor:
    return values * (torch.arange(values.shape[-1], device=values.device) % 2)


@contextmanager
def _windows_of(adapter: Adapter, tokens: int) -> Iterator[None]:
    """Narrow every sliding window, since a real one is far longer than a check can afford to be."""
    holders = [*adapter.modules, *(vars(module).get("config") for module in adapter.modules)]
    settings = {id(holder): vars(holder) for holder in holders if hasattr(holder, "__dict__")}
    windows = [
        (own, own["sliding_window"]) for own in settings.values() if own.get("sliding_window")
    ]
    try:
        for own, _ in windows:
            own["sliding_window"] = tokens
        yield
    finally:
        for own, window in windows:
            own["sliding_window"] = window
