"""Attention from span to span, and one head's whole pattern."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from tomlens.attribution.common import Reader
from tomlens.engine.adapter import Model
from tomlens.engine.columns import choose_columns
from tomlens.engine.prompt_format import Format
from tomlens.errors import TomlensError, is_whole_number
from tomlens.plots.attention import draw_patterns
from tomlens.plots.theme import Title
from tomlens.results.cells import Cell
from tomlens.results.edits import GivenEdits
from tomlens.results.readings import SIDES, Readings
from tomlens.stories.pair import Pair


def attention(
    model: Model,
    pairs: Iterable[Pair],
    *,
    at: str = "last",
    to: str = "spans",
    layers: int | Iterable[int] | None = None,
    edits: GivenEdits = None,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Readings:
    """Each head's attention from the tokens `at` (their mean) to the tokens `to` (their sum).

    Both are as `at` in `patch`; only `to` may be "spans" or "each". What is missing from 1 goes to
    tokens in no column: those in no span, such as BOS, or with "each" those with no partner.
    """
    if at in ("each", "spans", None):
        raise TomlensError(f"at={at!r} names many columns. Use 'last', 'all' or a span's name.")
    if not isinstance(to, str):
        raise TomlensError(f"to is {to!r}. Use 'spans', 'each', 'last', 'all' or one span's name.")
    reader = Reader(model, pairs, edits, format, engine, seed, progress)
    layers = reader.experiment.adapter.resolve_layers(layers)
    queries = reader.tokens(choose_columns(reader.encoded, at), allow_empty=False)
    columns = choose_columns(reader.encoded, to)
    keys = reader.tokens(columns, allow_empty=True)

    def read(index: int, pattern: Float[Tensor, "layer query head key"]) -> Tensor:
        mean = pattern[:, list(queries[index][0])].float().mean(1)
        sums = torch.stack([mean[..., list(column)].sum(-1) for column in keys[index]], dim=-1)
        return sums if columns.swept else sums[..., 0]

    data, values = reader.behaviour(), reader.read("pattern", layers, read)
    arguments = {"reading": "attention", "site": "head", "at": at, "to": columns.at}
    return reader.result(Readings, data, values, "pattern", layers, columns, **arguments)


def show_attention(
    model: Model,
    pair: Pair,
    head: tuple[int, int],
    *,
    edits: GivenEdits = None,
    format: Format | None = None,
    engine: str = "auto",
) -> Figure:
    """Draw a head's attention pattern on a pair, clean beside corrupt."""
    if not isinstance(pair, Pair):
        raise TomlensError("show_attention draws one pair, such as pairs[0].")
    index = tuple(head)[:2] if isinstance(head, Iterable) else ()
    is_other_cell = isinstance(head, Cell) and head.head is None
    if is_other_cell or len(index) != 2 or not all(map(is_whole_number, index)):
        raise TomlensError(f"{head!r} is not a head. Give (layer, head).")
    (layer, number), patterns = map(int, index), {}
    reader = Reader(model, [pair], edits, format, engine, 0, False)
    experiment, adapter = reader.experiment, reader.experiment.adapter
    if isinstance(head, Cell) and adapter.heads(head.site) != adapter.n_heads:
        raise TomlensError(f"{head!r} serves several query heads. Name one as (layer, head).")
    adapter.check_place("pattern", layer, number)

    def keep(side: int, pattern: Float[Tensor, "layer query head key"]) -> None:
        words = experiment.encoder.words(reader.prompts[side])
        patterns[SIDES[side]] = words, pattern[0, :, number].float().cpu().numpy()

    experiment.runner.read([prompt.item for prompt in reader.prompts], "pattern", [layer], keep)
    title = Title(f"Attention of head {layer}.{number}", [str(experiment.adapter.cfg.model_name)])
    return draw_patterns({side: patterns[side] for side in SIDES}, title)
