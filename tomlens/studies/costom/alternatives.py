"""`costom.probe`, `costom.restore` and `costom.steering`: alternatives to the steps of CoSToM.

CoSToM finds the layer that holds the mental states in a dialogue (`trace.py`), and then trains an
adapter up to that layer (`align.py`). Here linear probes or activation patching look for the layer,
and a steering vector stands in for the training. Each function turns dialogues into the input of a
general tomlens method. In generated dialogues each speaker, or *agent*, ranks three *items*. A
desire is their own ranking, and a belief is their view of the partner's.
"""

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
    """Fit a linear probe on each layer, for one mental state of one agent in the dialogues.

    Args:
        model: The model to probe.
        dialogues: Labelled dialogues. Those that lack the label are left out, with a warning.
        state: "desire" or "belief"; or "intention", in generated dialogues.
        agent: Whose state it is.
        level: For a desire or a belief, the priority of the item: "high", "medium" or "low".
        **options: The arguments of `tomlens.probe`. The default `site` is "resid_post".

    Returns:
        The probes, with each layer's accuracy.

    Examples:
        >>> dialogues = tomlens.stories.negotiations(24)
        >>> tomlens.costom.probe(model, dialogues, "desire", n_shuffles=1).accuracy.dims
        ('layer',)
    """
    listed = check_dialogues(dialogues)
    check_choice("state", state, ("desire", "belief", "intention"))
    statements = as_statements(listed, state, agent, "" if state == "intention" else level)
    label = f"{state} of {agent!r}" + ("" if state == "intention" else f" at level {level!r}")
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
    """Trace by activation patching: corrupt each dialogue, and restore one cell at a time.

    A cell is one place in the model, such as a layer at a named span of the prompt. A dialogue's
    twin is a copy of it in which two items are swapped.

    Args:
        model: The model to patch.
        dialogues: Generated dialogues, which have twins: see `tomlens.stories.twins`.
        state: The mental state that is asked for.
        site: The site to restore, as in `tomlens.patch`.
        noise: By default the corrupt run is a twin with two items swapped. With a number, such as
            3, it is the same text with noise on those items, as in `tomlens.patch`.
        **options: The arguments of `tomlens.patch`. The default `at` is "spans".

    Returns:
        The effect of restoring each cell.

    Examples:
        >>> sweep = tomlens.costom.restore(model, tomlens.stories.negotiations(2), layers=[0])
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
    """Make a steering that mimics a prompt to consider the partner. It needs no training.

    Its vector is the mean difference between the request for a reply with and without that prompt.
    It acts from the reply on, so use it with `respond(..., mode="direct")`.

    Args:
        model: The model to steer.
        dialogues: The dialogues to average over. They need no labels.
        layers: The layers whose outputs are steered, or a trace that found a readable layer.
        alpha: The strength, as a multiple of the vector.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The steering. It is an edit, so other methods take it as `edits=`.

    Examples:
        >>> steering = tomlens.costom.steering(model, tomlens.stories.negotiations(2), 1)
        >>> list(steering.vectors)
        [('resid_post', 1, None)]
    """
    listed = check_dialogues(dialogues)
    format, view = resolve_format(options["format"]), ModelView(model)
    check_items(listed, Dialogue, "turns", next_turn)  # type: ignore[arg-type]
    chosen = route_of(layers, view).layer if isinstance(layers, Trace) else layers
    pairs = []
    for dialogue in listed:
        clean, corrupt = (
            f"{dialogue.text}\n{request}" + ("" if format.chat else f"\n{reply}")
            for request, reply, _ in (next_turn(dialogue, SCAFFOLD), next_turn(dialogue))
        )
        # Only the prompts are read, so the answers may be any.
        pairs.append(Pair(clean, corrupt, "I", "You", group=dialogue.group))
    where = view.resolve_layers(chosen)
    return contrast_steering(model, pairs, where, site="resid_post", alpha=alpha, **options)
