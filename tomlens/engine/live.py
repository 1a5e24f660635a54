"""Edits on the user's own calls of a model: `intervene`, and their export as hooks."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn

from torch import Tensor

from tomlens.engine.adapter import OWN_PASS, Model
from tomlens.engine.batch_hooks import BatchEditor, PassEditor, Row
from tomlens.engine.binding import ACTIVE
from tomlens.engine.edits import Item
from tomlens.engine.prompt_format import Format
from tomlens.engine.sites import hook_name
from tomlens.errors import TomlensError
from tomlens.results.edits import GivenEdits
from tomlens.stories.pair import Pair


@contextmanager
def intervene(
    model: Model,
    *edits: GivenEdits,
    pairs: Iterable[Pair] | None = None,
    format: Format | None = None,
) -> Iterator[Model]:
    """Inside the block, calls of the model, its `generate` and tomlens's methods are all edited.

    Args:
        pairs: Where edits name spans: the pairs that the prompts come from.
        format: How those pairs, a mean's reference and a transplant's source are tokenized.
    """
    editor = BatchEditor(model, edits, pairs, format)
    calls = _Calls(editor)
    wrappers = {
        "forward": calls.forward,
        "generate": calls.generate,
        "generate_stream": calls.generate_stream,
        "hf_generate": _refuse_hf_generate,
    }
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            if hasattr(type(model), name):
                stack.enter_context(_wrapped(model, name, wrapper))
        outer = ACTIVE.get(model, ())
        stack.callback(ACTIVE.__setitem__, model, outer)
        ACTIVE[model] = (*outer, editor.edits)
        yield model


def fwd_hooks(
    model: Model,
    edits: GivenEdits,
    prompts: str | list[str] | Tensor | None = None,
    *,
    pairs: Iterable[Pair] | None = None,
    format: Format | None = None,
) -> list[tuple[str, Callable[..., Tensor]]]:
    """The edits as TransformerLens hooks, for `model.run_with_hooks` or `model.hooks`.

    A hook sees neither padding nor where a prompt ends, so give the `prompts` (texts or tokens)
    that you will run. Without them, each pass is taken for one whole prompt, and a pass of one
    token for a generated token. The other arguments are those of `intervene`.
    """
    editor = BatchEditor(model, edits, pairs, format)
    given = None if prompts is None else editor.rows(prompts)
    items = editor.items(given or [])

    def edit(key: tuple[str, int], activation: Tensor, hook: Any = None) -> Tensor:
        batch = len(activation) if activation.ndim > 2 else len(given or [None])
        width = editor.adapter.by_position(key[0], activation, batch).shape[1]
        if given is None and batch > 1 and editor.is_positional:
            raise TomlensError(
                "These hooks cannot see a batch's padding. Give fwd_hooks the prompts, or use "
                "tomlens.intervene."
            )
        if given is None:
            rows = [Row((-1,) * width, list(range(width)))] * batch
            placed = _onward_only(editor, batch) if width == 1 else editor.items(rows)
        else:
            rows, placed = given, items
        columns = len(rows[0].positions)
        if len(rows) != batch or 1 < width < columns:
            raise TomlensError(
                f"These hooks were made for {len(rows)} × {columns} tokens, but got {batch} × "
                f"{width}. Give fwd_hooks the prompts that you run."
            )
        is_cached = width == 1 and (given is None or columns > 1)
        # Only a pattern shows how many tokens came before, and only for a pattern does it matter.
        cached = max(columns, activation.shape[-1] - 1) if key[0] == "pattern" else columns
        return PassEditor(editor.adapter, rows, placed, cached * is_cached, width)(key, activation)

    return [(hook_name(*key), partial(edit, key)) for key in editor.keys]


def _onward_only(editor: BatchEditor, batch: int) -> list[Item]:
    """For tokens after a prompt that is not known."""
    return [Item((-1,), changes=editor.binder.onward(editor.edits))] * batch


@dataclass
class _Generation:
    """A call of `generate`: its input, until its first pass has shown how that is padded."""

    given: Any
    options: dict[str, Any]
    has_started: bool = False


class _Calls:
    """Stands around the model's methods to learn the padding and the prompts: a hook cannot."""

    def __init__(self, editor: BatchEditor) -> None:
        self._editor = editor
        self._generation: _Generation | None = None
        self._rows: list[Row] = []
        self._items: list[Item] = []

    def forward(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if OWN_PASS.get():
            return run()
        editor, given = self._editor, arguments["input"]
        start, generation = _cached_length(arguments), self._generation
        if not start and not (generation and generation.has_started):
            self._begin(arguments)
        is_one = isinstance(given, str) or getattr(given, "ndim", 2) == 1
        if (batch := 1 if is_one else len(given)) != len(self._rows):
            self._continue_unknown(batch, start)

        def edit(key: tuple[str, int], activation: Tensor) -> Tensor:
            if not passes:
                width = editor.adapter.by_position(key[0], activation, len(self._rows)).shape[1]
                passes.append(PassEditor(editor.adapter, self._rows, self._items, start, width))
            return passes[0](key, activation)

        passes: list[PassEditor] = []
        is_whole = not arguments.get("start_at_layer") and arguments.get("stop_at_layer") is None
        hooks = {key: partial(edit, key) for key in editor.keys}
        # Only for this pass: the model's own reset_hooks then cannot remove them.
        with editor.adapter.hooked(hooks, first=True, must_fire=is_whole):  # type: ignore[arg-type]
            return run()

    def generate(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        with self._generating(_Generation(arguments.get("input", ""), _text_options(arguments))):
            return run()

    def generate_stream(self, run: Callable[[], Any], arguments: dict[str, Any]) -> Iterator[Any]:
        steps, generation = run(), _Generation(arguments.get("input", ""), _text_options(arguments))
        state = self._rows, self._items
        while True:
            self._rows, self._items = state
            with self._generating(generation):
                piece = next(steps, steps)
            if piece is steps:
                return
            state = self._rows, self._items
            yield piece

    @contextmanager
    def _generating(self, generation: _Generation) -> Iterator[None]:
        outer, self._generation = self._generation, generation
        try:
            yield
        finally:
            self._generation = outer

    def _begin(self, arguments: dict[str, Any]) -> None:
        given, options = arguments["input"], _text_options(arguments)
        if self._generation:
            self._generation.has_started = True
            # A HookedTransformer passes on embeddings, in which no prompt can be looked up.
            if isinstance(given, Tensor) and given.is_floating_point():
                given, options = self._generation.given, self._generation.options
        self._rows = self._editor.rows(given, arguments.get("attention_mask"), **options)
        self._items = self._editor.items(self._rows)

    def _continue_unknown(self, batch: int, start: int) -> None:
        if self._editor.is_positional:
            raise TomlensError(
                "This pass continues a cache whose prompts did not run inside the block, so it is "
                "not known where they end. Run them inside it."
            )
        self._rows = [Row((-1,), [0] * start)] * batch
        self._items = _onward_only(self._editor, batch)


def _text_options(arguments: dict[str, Any]) -> dict[str, Any]:
    names = ("prepend_bos", "padding_side")
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _cached_length(arguments: dict[str, Any]) -> int:
    if (cache := arguments.get("past_key_values")) is not None:
        return int(cache.get_seq_length())
    if (cache := arguments.get("past_kv_cache")) is not None:
        return int(cache[0].past_keys.shape[1])
    return 0


def _refuse_hf_generate(run: Callable[[], Any], arguments: dict[str, Any]) -> NoReturn:
    raise TomlensError(
        "hf_generate would pass by the edits. Use model.generate or tomlens.generate."
    )


@contextmanager
def _wrapped(model: Model, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the call, ready to run, and its arguments by name."""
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
