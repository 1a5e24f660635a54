"""A look at what a sweep works with: the raw activations, and the match between two prompts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from tomlens.engine.adapter import Adapter, Model
from tomlens.engine.alignment import align
from tomlens.engine.columns import choose_columns
from tomlens.engine.edits import Positions, fit_keys
from tomlens.engine.experiment import Experiment
from tomlens.engine.prompt_format import Format, resolve_format
from tomlens.engine.sites import HOOKS, layer_axis
from tomlens.engine.tokens import Encoder, Prompt, TokenPair
from tomlens.errors import TomlensError, check_choice
from tomlens.patching.rules import SIDES
from tomlens.plots.alignment import draw_alignment
from tomlens.plots.theme import Title
from tomlens.stories.pair import Pair, check_pairs


def activations(
    model: Model,
    items: Iterable[str] | Iterable[Pair],
    site: str,
    *,
    at: str = "last",
    layers: int | Iterable[int] | None = None,
    format: Format | None = None,
    engine: str = "auto",
    progress: bool = True,
) -> xr.DataArray:
    """The values of a site in float32, for texts or for both prompts of pairs.

    The axes are `item` (or `pair` and `side`), `layer`, `head` and `position` where they apply,
    and `unit` (`key` for a pattern). With at="each", position i is token i, and NaN after a
    prompt's end. A span, or "all", gives the mean over its tokens.
    """
    check_choice("site", site, HOOKS)
    experiment = Experiment(model, format=format, engine=engine, progress=progress)
    layers = experiment.adapter.resolve_layers(layers)
    listed: list[Any] = [items] if isinstance(items, str | Pair) else list(items)
    if listed and all(isinstance(item, str) for item in listed):
        pairs = [_text_as_pair(experiment.encoder, *numbered) for numbered in enumerate(listed)]
        sides: tuple[str, ...] = SIDES[:1]
    else:
        pairs, sides = experiment.encoder.pairs(check_pairs(listed)), SIDES
    prompts: list[Prompt] = [getattr(pair, side) for pair in pairs for side in sides]
    longest = max(map(len, prompts))

    names: list[Any] = list(range(longest))
    tokens: list[list[Positions]] = [[(p,) for p in range(len(prompt))] for prompt in prompts]
    if at != "each":
        columns = choose_columns(pairs, at or "last")
        names = list(columns.names)
        if len(sides) == 1 and "change" in names:
            raise TomlensError(
                "The texts differ in their number of sentences, so their spans do not "
                "correspond. Use at='each', or pairs with named spans."
            )
        tokens = [
            [getattr(c, side) for c in of_pair] for of_pair in columns.by_pair for side in sides
        ]

    adapter = experiment.adapter
    heads = adapter.heads(site)
    unit = longest if site == "pattern" else adapter.cfg.d_head if heads else adapter.cfg.d_model
    values = np.full((len(prompts), len(layers), heads or 1, len(names), unit), np.nan, np.float32)

    def keep(index: int, read: Float[Tensor, "layer pos *site"]) -> None:
        read = (fit_keys(read, longest) if site == "pattern" else read).float().cpu()
        for column, positions in enumerate(tokens[index]):
            mean = read[:, list(positions)].mean(1).reshape(len(layers), -1, unit)
            values[index, :, :, column] = mean.numpy()
        bar.update()

    with experiment.bar(f"read {site}", len(prompts), " prompts") as bar:
        experiment.runner.read([prompt.item for prompt in prompts], site, layers, keep)

    last = "key" if site == "pattern" else "unit"
    array = xr.DataArray(
        values.reshape(len(pairs), len(sides), *values.shape[1:]),
        dims=("pair", "side", "layer", "head", "position", last),
        coords={
            "pair": np.arange(len(pairs)),
            "side": list(sides),
            "layer": layer_axis(site, layers),
            "head": np.arange(heads or 1),
            "position": names,
        },
        name=site,
        attrs=adapter.describe() | {"at": at},
    )
    if at == "each":
        words = [experiment.encoder.words(p) + [""] * (longest - len(p)) for p in prompts]
        by_pair = np.reshape(words, (len(pairs), len(sides), longest))
        array.coords["token"] = ("pair", "side", "position"), by_pair
    unused = {"side": len(sides) == 1, "head": not heads, "position": at not in ("each", "spans")}
    array = array.squeeze([dim for dim, drop in unused.items() if drop], drop=True)
    return array.rename(pair="item") if len(sides) == 1 else array


def show_alignment(model: Model, pair: Pair, *, format: Format | None = None) -> Figure:
    """Draw which token of one prompt is patched into which of the other, and which have none."""
    if not isinstance(pair, Pair):
        raise TomlensError("show_alignment draws one pair, such as pairs[0].")
    encoder = Encoder(Adapter(model), resolve_format(format))
    (tokens,) = encoder.pairs(check_pairs([pair]))
    alignment = align(tokens)
    lines = [f"{fault[0].upper()}{fault[1:]}." for fault in alignment.unequal]
    lines += choose_columns([tokens], "all").notes
    return draw_alignment(
        (encoder.words(tokens.clean), encoder.words(tokens.corrupt)),
        (tokens.clean.spans, tokens.corrupt.spans),
        alignment.links,
        Title("Which tokens are patched into which", lines or ["Every token has a partner."]),
    )


def _text_as_pair(encoder: Encoder, index: int, text: str) -> TokenPair:
    """A text beside itself, so that it gets its columns as a pair does."""
    try:
        prompt = encoder.prompt(text, {})
    except TomlensError as error:
        raise TomlensError(f"In item {index}: {error}") from None
    return TokenPair(prompt, prompt, f"item {index}")
