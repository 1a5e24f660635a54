"""One view of a TransformerBridge or a HookedTransformer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tomlens.edits.base import LowRank
from tomlens.edits.sites import NEURON, PER_HEAD, SCORES, hook_name
from tomlens.engine.model.hook_check import survey
from tomlens.engine.model.low_rank import attached
from tomlens.engine.model.threads import IS_MEASURING, in_this_thread, turn
from tomlens.errors import TomlensError, is_whole_number

# TransformerLens 4 has no HookedTransformer to name in a union.
Model = Any
Hook = Callable[[Tensor], Tensor | None]
# The architectures whose blocks the fast engine knows.
ARCHITECTURES = (
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "Gemma2ForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)
# A model does not know which commit it came from, so load_model notes it here.
REVISIONS: WeakKeyDictionary[Model, str | None] = WeakKeyDictionary()
# Set during the engine's own passes, which `intervene` leaves alone: the engine knows its edits.
OWN_PASS: ContextVar[bool] = ContextVar("own_pass", default=False)
# For each model: the modules that it had when it was surveyed, and the faults that were found.
_SURVEYS: WeakKeyDictionary[Model, tuple[object, dict[tuple[str, int], str]]] = WeakKeyDictionary()


class ModelView:
    """Sizes, hooks and plain passes of a model. Made anew for each call, so it is never stale."""

    def __init__(self, model: Model) -> None:
        classes = {cls.__name__ for cls in type(model).__mro__}
        if not classes & {"TransformerBridge", "HookedTransformer"}:
            raise TomlensError(
                f"The model is a {type(model).__name__}, not a TransformerBridge or a "
                "HookedTransformer. Get one with tomlens.load_model(name)."
            )
        self.model = model
        self.is_bridge = "TransformerBridge" in classes
        self.cfg = cfg = model.cfg
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        ungrouped = not self.is_bridge and cfg.ungroup_grouped_query_attention
        self.n_kv_heads: int = cfg.n_heads if ungrouped else cfg.n_key_value_heads or cfg.n_heads
        self.architecture: str | None = (
            cfg.architecture if self.is_bridge else cfg.original_architecture
        )
        # A bridge keeps the Hugging Face model outside its own module tree.
        roots = [model, model.original_model] if self.is_bridge else [model]
        with turn(model):
            found = chain(*(root.modules() for root in roots))
            self.modules: list[nn.Module] = list(dict.fromkeys(found))
        weights = [w for module in self.modules for w in module.parameters(recurse=False)]
        self.devices = list(dict.fromkeys(weight.device for weight in weights))
        self.device = next((d for d in self.devices if d.type != "meta"), torch.device("cpu"))
        self.dtype = max((w for w in weights if w.is_floating_point()), key=Tensor.numel).dtype
        # Changes of weights, which hold inside `inference`.
        self.low_rank: tuple[LowRank, ...] = ()
        self._faults: dict[tuple[str, int], str] = {}

    def check_model(self) -> None:
        """Survey the model, unless that was done before. `hook_point` then refuses bad sites."""
        with turn(self.model), self.adapted(()):
            state = [(id(m), vars(m).get("_disable_adapters")) for m in self.modules]
            if self.model not in _SURVEYS or _SURVEYS[self.model][0] != state:
                _SURVEYS[self.model] = state, survey(self)
            self._faults = _SURVEYS[self.model][1]

    @property
    def tolerance(self) -> float:
        """The share of a score that rounding can explain."""
        return 1e-3 if self.dtype.itemsize >= 4 else 0.2

    def heads(self, site: str) -> int | None:
        """How many heads a site has; None where it is not split by head."""
        if site not in PER_HEAD:
            return None
        return self.n_kv_heads if site in ("k", "v") else self.n_heads

    def width(self, site: str, layer: int) -> int:
        """How many numbers a token has at a site, or in one head of it, by the model's config."""
        if site not in PER_HEAD:
            return self.cfg.d_mlp if site == NEURON else self.cfg.d_model
        # Some models have wider heads in their global layers.
        attention = getattr(
            self.model.blocks[layer]._modules.get("attn"), "original_component", None
        )
        return getattr(attention, "head_dim", None) or self.cfg.d_head

    def common_width(self, site: str, layers: Sequence[int]) -> int:
        first = self.width(site, layers[0])
        if any(self.width(site, layer) != first for layer in layers):
            alike = [layer for layer in layers if self.width(site, layer) == first]
            raise TomlensError(
                f"Site {site!r} has different widths in these layers, so no one array holds them. "
                f"Take those of one width at a time, such as layers={alike}."
            )
        return first

    def layers_with(self, site: str) -> list[int]:
        """A hybrid model has attention in only some of its layers."""
        return [n for n in range(self.n_layers) if hook_name(site, n) in self.points]

    def units(self, site: str) -> int:
        """How many units a mask has in each layer."""
        if site == NEURON and not self.cfg.d_mlp:
            raise TomlensError(
                "This model does not say how many neurons it has. Choose another site."
            )
        return self.heads(site) or (self.cfg.d_mlp if site == NEURON else self.cfg.d_model)

    def resolve_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        if layers is None:
            return list(range(self.n_layers))
        chosen = list(layers) if isinstance(layers, Iterable) else [layers]
        for layer in chosen:
            if not is_whole_number(layer) or not 0 <= layer < self.n_layers:
                raise TomlensError(
                    f"Unknown layer {layer!r}. This model has layers 0 to {self.n_layers - 1}."
                )
        if not chosen:
            raise TomlensError("layers is empty. Name at least one, or leave it out for all.")
        return sorted({int(layer) for layer in chosen})

    def check_place(self, site: str, layer: int, head: int | None) -> None:
        self.resolve_layers(layer)
        self.hook_point(site, layer)
        count = self.heads(site) or 0
        if head is not None and not 0 <= head < count:
            raise TomlensError(
                f"Unknown head {layer}.{head}. Site {site!r} has heads 0 to {count - 1}."
            )

    def indices(self, values: Any) -> Int[Tensor, "..."]:
        """Indices on the CPU serve a tensor on any device."""
        device = self.device if len(self.devices) == 1 else "cpu"
        return torch.as_tensor(values, dtype=torch.long, device=device)

    def run(self, tokens: Int[Tensor, "batch pos"], **options: Any) -> Float[Tensor, "batch pos _"]:
        # Without a mask, TransformerLens takes a BOS that is also the pad token for padding.
        tokens = tokens.to(self.device)
        mask, before = torch.ones_like(tokens), OWN_PASS.set(True)
        try:
            return self.model(tokens, attention_mask=mask, **options)
        finally:
            OWN_PASS.reset(before)

    @property
    def embeds_positions(self) -> bool:
        """Whether a position embedding is added to the residual stream, as in GPT-2."""
        return self.cfg.positional_embedding_type == "standard"

    def embed(self, texts: Sequence[Sequence[int]]) -> Float[Tensor, "text pos d_model"]:
        """The model's own way into block 0, whatever it adds or scales."""
        longest = max(map(len, texts))
        padded = [[*text, *[text[-1]] * (longest - len(text))] for text in texts]
        return self.run(self.indices(padded), stop_at_layer=0)

    def by_position(
        self, site: str, activation: Tensor, batch: int
    ) -> Float[Tensor, "b pos *site"]:
        """A view of a hook's tensor. Some architectures flatten the batch or the heads."""
        if site in ("pattern", SCORES):
            return activation.transpose(1, 2)
        heads = self.heads(site)
        if heads is None:
            return activation.view(batch, -1, activation.shape[-1])
        return activation if activation.ndim == 4 else activation.unflatten(-1, (heads, -1))

    def stop_tokens(self) -> set[int]:
        config = getattr(getattr(self.model, "original_model", None), "generation_config", None)
        more = getattr(config, "eos_token_id", None)
        stops = [self.model.tokenizer.eos_token_id, *(more if isinstance(more, list) else [more])]
        return {token for token in stops if token is not None}

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No dropout and no graph. Not inference_mode: buffers made in it break later gradients."""
        with turn(self.model):
            training = [module for module in self.modules if module.training]
            before = IS_MEASURING.set(True)
            try:
                for module in training:
                    object.__setattr__(module, "training", False)
                with torch.no_grad(), attached(self.model, self.low_rank), self.adapted(()):
                    yield
            finally:
                IS_MEASURING.reset(before)
                for module in training:
                    object.__setattr__(module, "training", True)

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """As `inference`, but with a graph, in which the model's own weights take no gradient."""
        with self.inference(), torch.enable_grad():
            weights = [w for m in self.modules for w in m.parameters(False) if w.requires_grad]
            try:
                for weight in weights:
                    weight.requires_grad_(False)
                yield
            finally:
                for weight in weights:
                    weight.requires_grad_(True)

    @contextmanager
    def adapted(self, low_rank: tuple[LowRank, ...]) -> Iterator[None]:
        """What `inference` attaches, if it is entered inside this block."""
        before, self.low_rank = self.low_rank, low_rank
        try:
            yield
        finally:
            self.low_rank = before

    @contextmanager
    def hooked(
        self, hooks: dict[tuple[str, int], Hook], *, first: bool = False, must_fire: bool = True
    ) -> Iterator[None]:
        """Attach a hook to each (site, layer), and afterwards remove these and no others.

        With `first`, they run before the user's own hooks, which then see their effect.
        """
        attached = []
        silent = set(hooks)

        def attach(key: tuple[str, int]) -> None:
            def fire(activation: Tensor, hook: Any) -> Tensor | None:
                silent.discard(key)
                return hooks[key](activation)

            point = self.hook_point(*key)
            point.add_hook(in_this_thread(fire), prepend=first)
            attached.append((point, point.fwd_hooks[0 if first else -1]))

        try:
            for key in hooks:
                attach(key)
            yield
        finally:
            for point, handle in attached:
                handle.hook.remove()
                point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]
        if silent and must_fire:
            site, layer = min(silent)
            raise TomlensError(
                f"The hook of site {site!r} never fired in layer {layer} of this model. "
                "Choose another site."
            )

    @cached_property
    def points(self) -> dict[str, Any]:
        return self.model.hook_dict  # a bridge builds it anew on each access

    def hook_point(self, site: str, layer: int) -> Any:
        name = hook_name(site, layer)
        point = self.points.get(name)
        if point is None:
            if others := self.layers_with(site):
                raise TomlensError(
                    f"Layer {layer} of this model has no site {site!r}. The layers that have it "
                    f"are {others}."
                )
            raise TomlensError(f"This model has no {name} for site {site!r}. Choose another site.")
        if fault := self._faults.get((site, layer)):
            raise TomlensError(
                f"Site {site!r} cannot be used in this model: its {name} {fault}. Choose another "
                "site."
            )
        return point

    def has_user_hooks(self) -> bool:
        for module in self.modules:
            for hook in chain(module._forward_hooks.values(), module._forward_pre_hooks.values()):
                # Both libraries wire their own modules with hooks. TransformerLens also wraps the
                # user's in a function of its own, but only on hook points.
                package = str(getattr(hook, "__module__", "")).partition(".")[0]
                is_wiring = package in ("transformer_lens", "transformers")
                if not is_wiring or type(module).__name__ == "HookPoint":
                    return True
        return False

    @property
    def is_processed(self) -> bool:
        if self.is_bridge:
            return bool(getattr(self.model, "_weights_processed", False))
        # A HookedTransformer keeps no note of its processing; folded norms show in their type.
        return str(self.cfg.normalization_type).endswith("Pre")

    def check_tunable(self) -> None:
        if not self.is_bridge or self.is_processed:
            raise TomlensError(
                "Adapters need a TransformerBridge on unprocessed weights. Load the model with "
                "tomlens.load_model(name), with no hooked=True and no compatibility mode."
            )

    def traits(self) -> dict[str, Any]:
        """What models are compared by."""
        root = self.model.original_model if self.is_bridge else self.model
        sizes = {name: weight.numel() for name, weight in root.named_parameters()}
        # A bridge keeps a fused projection beside the parts that it splits it into.
        fused = [
            name for name in sizes if ".qkv." in name and name.replace(".qkv.", ".q.") in sizes
        ]
        return {
            "parameters": sum(sizes.values()) - sum(sizes[name] for name in fused),
            "family": str(self.architecture),
            "instruct": self._is_instruction_tuned(),
        }

    def _is_instruction_tuned(self) -> bool:
        """Some base models come with a chat template too, but do not stop where its turns end."""
        tokenizer = self.model.tokenizer
        if not (template := tokenizer.chat_template):
            return False
        marks = {n for n, t in tokenizer.added_tokens_decoder.items() if t.content in str(template)}
        is_named = re.search(r"instruct|chat|-it\b", str(self.cfg.model_name), re.IGNORECASE)
        stops_there = not marks or "eos_token" in str(template) or marks & self.stop_tokens()
        return bool(is_named or stops_there)

    def _number_format(self) -> dict[str, str]:
        """A quantized model is named for its weights, and computes in another type."""
        dtype = str(self.dtype).removeprefix("torch.")
        config = getattr(getattr(self.model, "original_model", None), "config", None)
        scheme = getattr(config, "quantization_config", None) or {}
        scheme = scheme if isinstance(scheme, dict) else vars(scheme)
        weights = (w for module in self.modules for w in module.parameters(recurse=False))
        packed = next((w for w in weights if w.itemsize < 2 or not w.is_floating_point()), None)
        if packed is None and not scheme.get("bits"):
            return {"dtype": dtype}
        method = scheme.get("quant_method")
        method = getattr(packed, "quant_type", None) or getattr(method, "value", method)
        is_four = hasattr(packed, "quant_state") or "4" in str(method)
        bits = scheme.get("bits") or (4 if is_four else 8)
        return {"dtype": f"{bits}-bit" + f" ({method})" * bool(method), "compute_dtype": dtype}

    def describe(self) -> dict[str, Any]:
        """What a result records of the model."""
        if self.is_bridge:
            processing = "compatibility mode" if self.is_processed else "none"
        else:
            processing = "norms folded" if self.is_processed else "norms not folded"
        return {
            "model": self.cfg.model_name,
            "model_class": "TransformerBridge" if self.is_bridge else "HookedTransformer",
            "revision": REVISIONS.get(self.model),
            **self._number_format(),
            "device": self.device.type,
            "weight_processing": processing,
        }
