"""Two other readings of tracing, and steering in place of training, on the same dialogues."""

from collections.abc import Iterable
from typing import Any, Unpack

from tomlens.edits.steering import Steering
from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.prompt_format import resolve_format
from tomlens.errors import TomlensError, check_choice, warn
from tomlens.methods.patching.patch import patch
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes import probe as fitting
from tomlens.methods.probes.result import Probes
from tomlens.methods.steering.contrast import contrast_steering
from tomlens.stories.dialogues.dialogue import Dialogue, check_dialogues
from tomlens.stories.dialogues.views import as_statements, twins
from tomlens.stories.items import check_items
from tomlens.stories.pair import Pair
from tomlens.studies.costom.align import route_of
from tomlens.studies.costom.respond import SCAFFOLD, next_turn
from tomlens.studies.costom.results.trace import Trace


def probe(
    model: Model,
    dialogues: Iterable[Dialogue],
    state: str = "belief",
    *,
    agent: str = "agent_1",
    level: str = "high",
    **options: Any,
) -> Probes:
    """A linear probe on each layer, for one label. `options` are those of `tomlens.probe`.

    Args:
        state: "desire" or "belief", at a `level`; or "intention", in generated dialogues.
    """
    listed = check_dialogues(dialogues)
    check_choice("state", state, ("desire", "belief", "intention"))
    statements = as_statements(listed, state, agent, "" if state == "intention" else level)
    label = f"{state} of {agent!r}" + f" at level {level!r}" * (state != "intention")
    if not statements:
        raise TomlensError(f"No dialogue has the {label}. See dialogue.asks for those it has.")
    if left := len(listed) - len(statements):
        warn(f"{left} of {len(listed)} dialogues lack the {label}: left out.")
    options.setdefault("site", "resid_post")
    return fitting.probe(model, statements, state, **options)


def restore(
    model: Model,
    dialogues: Iterable[Dialogue],
    state: str = "belief",
    *,
    site: str = "resid",
    noise: float | None = None,
    **options: Any,
) -> Sweep:
    """Corrupt each dialogue, and restore one cell at a time. `options` are those of `patch`.

    Args:
        noise: By default the corrupt run is a twin with two items swapped. With a number, such as
            3, it is the same text with noise on those items, as in `patch`.
    """
    options.setdefault("at", "spans")
    return patch(model, twins(dialogues, state), site, noise=noise, **options)


@public_method(without=["edits", "metric", "seed"])
def steering(
    model: Model,
    dialogues: Iterable[Dialogue],
    layers: int | Iterable[int] | Trace,
    *,
    alpha: float = 1.0,
    **options: Unpack[RunOptions],
) -> Steering:
    """With no training: add, from the reply on, what a prompt to consider the partner adds.

    The vector is the mean difference between the scaffolded and the neutral request, at these
    layers' outputs. Use it with `respond(..., mode="direct")`.
    """
    listed, format, view = (
        check_dialogues(dialogues),
        resolve_format(options["format"]),
        ModelView(model),
    )
    check_items(listed, Dialogue, "turns", next_turn)  # type: ignore[arg-type]
    chosen = route_of(layers, view).layer if isinstance(layers, Trace) else layers
    pairs = []
    for dialogue in listed:
        tails = next_turn(dialogue, SCAFFOLD), next_turn(dialogue)
        texts = [
            f"{dialogue.text}\n{t.request}" + f"\n{t.reply}" * (not format.chat) for t in tails
        ]
        # Only the prompts are read, so the answers may be any.
        pairs.append(Pair(texts[0], texts[1], "I", "You", group=dialogue.group))
    where = view.resolve_layers(chosen)
    return contrast_steering(model, pairs, where, site="resid_post", alpha=alpha, **options)
