"""`intervene`: applies edits to the user's own calls of a model.

An *edit* is a change to the model's run, such as an ablation, an added vector or a LoRA adapter. A
*block* in this file is a `with tomlens.intervene(...)` block, not a layer of the model.

A hook sees neither the attention mask nor the prompt's length. So the model's `forward` and
`generate` are wrapped to learn them, and hooks (`batch_hooks.py`) are attached for one pass at a
time. tomlens's own analyses skip those hooks: they get the edits from `open_edits`, and apply them
themselves.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from threading import get_ident
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from torch import Tensor

from tomlens.edits.base import Edits, GivenEdits
from tomlens.engine.editing.batch_hooks import BatchEditor, PaddedPrompt, PassEditor
from tomlens.engine.editing.binding import Binder
from tomlens.engine.model.low_rank import attached
from tomlens.engine.model.threads import model_lock
from tomlens.engine.model.view import OWN_PASS, Model, SiteLayer, hooks_at
from tomlens.engine.runners.jobs import Item
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError
from tomlens.stories.pair import Pair

# For each model: its open `intervene` blocks with their threads, and a stack that, when it is
# closed, takes the wrappers off the model's methods.
_OPEN: dict[Model, tuple[list[tuple[int, "_OpenBlock"]], ExitStack]] = {}


@contextmanager
def intervene(
    model: Model,
    *edits: GivenEdits,
    pairs: Iterable[Pair] | None = None,
    format: Format | None = None,
) -> Iterator[Model]:
    """Edit every run of the model inside a `with` block: calls, `generate` and tomlens's methods.

    Like `torch.no_grad`, it holds only for the thread that enters it. Blocks can be nested.

    Args:
        model: The model to edit. After the block it is as it was before.
        *edits: The edits, which apply in this order.
        pairs: If edits name spans: the pairs that the prompts come from.
        format: How those pairs, a mean's reference and a transplant's source are tokenized.

    Yields:
        The same model.

    Examples:
        >>> with tomlens.intervene(model, tomlens.ablate([(1, 0)])):
        ...     logits, cache = model.run_with_cache(pairs[0].clean)
        >>> bool(cache["blocks.1.attn.hook_z"][:, :, 0].any())
        False
    """
    block, thread = _OpenBlock(BatchEditor(model, edits, pairs, format)), get_ident()
    with model_lock(model):
        if model not in _OPEN:
            _OPEN[model] = [], _wrap_methods(model)
        blocks, wrappers = _OPEN[model]
        blocks.append((thread, block))
    try:
        yield model
    finally:
        with model_lock(model):
            blocks.remove((thread, block))
            if not blocks:
                wrappers.close()
                del _OPEN[model]


def open_edits(model: Model) -> list[tuple[Binder, Edits]]:
    """Return the edits of this thread's `intervene` blocks on a model, outermost first."""
    return [(block.editor.binder, block.editor.edits) for block in _own_blocks(model)]


def _own_blocks(model: Model) -> list["_OpenBlock"]:
    blocks, _ = _OPEN.get(model) or ([], None)
    return [block for thread, block in list(blocks) if thread == get_ident()]


def _wrap_methods(model: Model) -> ExitStack:
    """Wrap the model's methods so that each call goes through its thread's open blocks.

    One wrapper on each method serves all blocks, since those of two threads need not nest. Closing
    the returned stack removes the wrappers.
    """

    def through_blocks(name: str, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        for block in _own_blocks(model):
            run = partial(getattr(block, name), run, arguments)
        with model_lock(model):
            return run()

    stack = ExitStack()
    for name in ("forward", "generate", "generate_stream", "hf_generate"):
        if hasattr(type(model), name):
            stack.enter_context(_wrapped(model, name, partial(through_blocks, name)))
    return stack


class _Prompts(NamedTuple):
    """The prompts of a user's batch: how each is padded, and its item with the placed edits."""

    rows: list[PaddedPrompt]
    items: list[Item]


@dataclass
class _Generation:
    """A running call of `generate`. Its first pass shows how the prompts are padded."""

    given: Any
    options: dict[str, Any]
    batch: _Prompts | None = None


class _OpenBlock:
    """One open `intervene` block.

    It has a method for each wrapped method of the model. Each gets the call, ready to run, and the
    call's arguments by name, from which it learns the prompts and their padding.
    """

    def __init__(self, editor: BatchEditor) -> None:
        self.editor = editor
        self._generation: _Generation | None = None
        # The KV caches that were begun in this block, by id, since one kind cannot be hashed.
        self._caches: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def forward(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """Run one pass with the edits' hooks and adapters attached."""
        if OWN_PASS.get():
            return run()
        view, (cache, start) = self.editor.view, _cache(arguments)
        if self._generation:
            self._generation.batch = batch = self._generation.batch or self._begin(arguments)
        else:
            batch = self._continue(arguments, cache, start) if start else self._begin(arguments)
        if cache is not None and not start:
            self._caches[id(cache)] = cache

        def edit(key: SiteLayer, activation: Tensor) -> Tensor:
            if not passes:
                width = view.by_position(key[0], activation, len(batch.rows)).shape[1]
                passes.append(PassEditor(view, batch.rows, batch.items, start, width))
            return passes[0](key, activation)

        passes: list[PassEditor] = []
        is_whole = not arguments.get("start_at_layer") and arguments.get("stop_at_layer") is None
        # The hooks last for this pass only, so the model's own reset_hooks cannot remove them.
        hooks = view.hooked(hooks_at(self.editor.keys, edit), first=True, must_fire=is_whole)
        with attached(view.model, self.editor.edits.low_rank), hooks:
            return run()

    def generate(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        """Run a generation, in which all passes belong to the prompts of the first."""
        with self._generating(_Generation(arguments.get("input", ""), _text_options(arguments))):
            return run()

    def generate_stream(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Iterator[Any]:
        """As `generate`, for a stream. The user may make other calls between two of its steps."""
        steps, generation = run(), _Generation(arguments.get("input", ""), _text_options(arguments))
        while True:
            with self._generating(generation):
                piece = next(steps, steps)  # the iterator itself marks the end
            if piece is steps:
                return
            yield piece

    def hf_generate(self, run: Callable[[], Any], arguments: dict[str, Any]) -> NoReturn:
        raise TomlensError(
            "hf_generate would pass by the edits. Use model.generate or tomlens.generate."
        )

    @contextmanager
    def _generating(self, generation: _Generation) -> Iterator[None]:
        outer, self._generation = self._generation, generation
        try:
            yield
        finally:
            self._generation = outer

    def _begin(self, arguments: dict[str, Any]) -> _Prompts:
        """Return the prompts of a pass that starts its texts."""
        given, options = arguments["input"], _text_options(arguments)
        # A HookedTransformer's generate passes on embeddings, in which no prompt can be looked up.
        if self._generation and isinstance(given, Tensor) and given.is_floating_point():
            given, options = self._generation.given, self._generation.options
        rows = self.editor.rows(given, arguments.get("attention_mask"), **options)
        return _Prompts(rows, self.editor.items(rows))

    def _continue(self, arguments: dict[str, Any], cache: Any, start: int) -> _Prompts:
        """Return stand-ins for the prompts of a pass that continues a user's own KV cache.

        Whatever the prompts were, the new tokens come after them.
        """
        new = self.editor.rows(arguments["input"], **_text_options(arguments))
        is_known = id(cache) in self._caches or len(new[0].positions) == 1
        if self.editor.is_positional and not is_known:
            raise TomlensError(
                "This pass continues a cache that was not begun inside the block, so it is not "
                "known where its prompts end. Run them whole, inside it."
            )
        mask = getattr(cache, "previous_attention_mask", arguments.get("attention_mask"))
        earlier = [[1] * start] * len(new)
        if mask is not None and mask.ndim == 2 and mask.shape[1] >= start:
            earlier = mask[:, :start].tolist()
        rows = [
            PaddedPrompt((-1,), [0 if is_real else None for is_real in real]) for real in earlier
        ]
        return _Prompts(rows, self.editor.onward_only(len(rows)))


def _text_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call that decide how the model tokenizes and pads texts."""
    names = ("prepend_bos", "padding_side")
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _cache(arguments: dict[str, Any]) -> tuple[Any, int]:
    """Return the pass's KV cache, if any, and how many tokens it holds."""
    if (cache := arguments.get("past_key_values")) is not None:
        return cache, int(cache.get_seq_length())
    if (cache := arguments.get("past_kv_cache")) is not None:
        return cache, int(cache[0].past_keys.shape[1])
    return None, 0


@contextmanager
def _wrapped(model: Model, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of the model by `wrapper`, for the length of a `with` block.

    `wrapper` gets the original call, ready to run, and its arguments by name.
    """
    original, own = getattr(model, name), model.__dict__
    signature, was_own = inspect.signature(original), name in own

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        named = signature.bind(*args, **kwargs).arguments | kwargs
        return wrapper(partial(original, *args, **kwargs), named)

    own[name] = call
    try:
        yield
    finally:
        if was_own:
            own[name] = original
        else:
            del own[name]
