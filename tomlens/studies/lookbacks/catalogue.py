"""The thirteen experiments: what is written, what that should change, and what was published."""

from typing import NamedTuple

from tomlens.methods.causal.writes import Write
from tomlens.studies.lookbacks.designs import Design, newly_seen, renewed, reversed_rows

PUBLISHED_DEPTH = 80


class Entry(NamedTuple):
    design: Design
    variables: tuple[str, ...]
    writes: tuple[Write, ...]
    # The first and last layer of the window in Llama-3-70B-Instruct.
    published: tuple[int, int] | None
    hold: tuple[str, ...] = ()
    # The penalty for a subspace's mask; None where the paper has none.
    sparsity: float | None = 0.1


_SAME, _OTHER_CHARACTER, _OTHER_CONTAINER = renewed("ii"), renewed("ij"), renewed("ji")
_STATES, _OBJECTS = ("state_1", "state_2"), ("obj_1", "obj_2")
_CHARACTERS_CROSSED = Write(("char_1", "char_2"), crossed=True, layers="up_to")
_OBJECTS_CROSSED = Write(_OBJECTS, crossed=True, layers="up_to")
FROZEN_STATES = Write(_STATES, frozen=True)
LATE_FROZEN_STATES = Write(_STATES, frozen=True, layers="from")
_SOURCES = ("char_oi", "obj_oi")

EXPERIMENTS = {
    "answer_pointer": Entry(_SAME, ("pointer",), (Write("last"),), (34, 52)),
    "answer_payload": Entry(_SAME, ("payload",), (Write("last"),), (56, 79)),
    "binding_address": Entry(
        reversed_rows, ("address", "state_oi"), (Write(_STATES, crossed=True),), (33, 38)
    ),
    "binding_source": Entry(
        _SAME,
        _SOURCES,
        (_CHARACTERS_CROSSED, _OBJECTS_CROSSED, FROZEN_STATES),
        (20, 34),
        ("address",),
        0.01,
    ),
    # Scored against the same prediction. Addresses and pointers swap together, so it should fail.
    "binding_source_control": Entry(
        _SAME, _SOURCES, (_CHARACTERS_CROSSED, _OBJECTS_CROSSED), None, ("address",), 0.01
    ),
    "character_oi": Entry(
        _OTHER_CHARACTER,
        ("char_oi",),
        (
            _CHARACTERS_CROSSED,
            Write(_OBJECTS, frozen=True),
            FROZEN_STATES,
            Write("q_char", frozen=True, layers="up_to"),
        ),
        (15, 19),
        ("address",),
        0.01,
    ),
    "container_oi": Entry(
        _OTHER_CONTAINER,
        ("obj_oi",),
        (_OBJECTS_CROSSED, FROZEN_STATES, Write("q_obj", frozen=True, layers="up_to")),
        (19, 34),
        ("address",),
        0.01,
    ),
    "character_pointer": Entry(_OTHER_CHARACTER, ("q_char",), (Write("q_char"),), (14, 26)),
    "container_pointer": Entry(_OTHER_CONTAINER, ("q_obj",), (Write("q_obj"),), (17, 29)),
    "both_pointers": Entry(_SAME, ("q_char", "q_obj"), (Write("q_char"), Write("q_obj")), (17, 29)),
    "visibility_source": Entry(newly_seen, ("sees",), (Write("vis_2"),), (10, 23), sparsity=0.03),
    "visibility_payload": Entry(
        newly_seen, ("watched",), (Write("tail"),), (31, 52), sparsity=None
    ),
    "visibility_address": Entry(
        newly_seen, ("sees", "watched"), (Write(("vis_2", "tail")),), (12, 52), sparsity=None
    ),
}
