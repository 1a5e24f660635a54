"""The keys of a stored record are part of the file format, whatever the code calls them."""

from pathlib import Path

import pytest

import tomlens
from tomlens.results import storage

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def fresh(results, planted, planted_probes, rescue):
    """A new object for each file of format 1 that is cheap to make, by the file's name."""
    model, pairs = planted.model, planted.pairs(4)
    return {
        "sweep": results["heads"],
        **{name: results[name] for name in ("difference", "evaluation", "validation")},
        "screened": tomlens.patch(model, pairs, "head", screen=2),
        "steered": tomlens.validate(model, planted_probes.steering(k=1), pairs, n_random=2),
        "circuit": tomlens.evaluate_circuit(model, planted.heads, pairs, n_random=1),
        "readings": tomlens.logit_lens(model, pairs),
        "attribution": tomlens.attribute(model, pairs),
        "answers": tomlens.evaluate(
            model, tomlens.stories.questions(pairs), method="generation", max_new_tokens=2
        ),
        "probes": planted_probes,
        "steering": planted_probes.steering(k=1),
        "study": rescue,
    }


def stored_keys(path):
    """As the file has them, with nothing filled in or translated."""
    description, _ = storage.read(path)
    record = description["record"]
    arguments = (f"arguments.{key}" for key in record["arguments"])
    return {f"kind {description['kind']}", *record, *arguments}


def test_new_files_have_every_key_of_the_old_ones(fresh, tmp_path):
    missing = {
        name: stored_keys(FORMAT_1 / f"{name}.tomlens") - stored_keys(made.save(tmp_path / name))
        for name, made in fresh.items()
    }
    assert {name: keys for name, keys in missing.items() if keys} == {}


def test_reading_fills_in_what_older_files_lack():
    assert not {"notes", "edits"} & stored_keys(FORMAT_1 / "evaluation.tomlens")
    result = tomlens.load_result(FORMAT_1 / "evaluation.tomlens")
    for record in (result.record, result.parts["other"].record):
        assert (record["notes"], record["edits"]) == ([], [])


def test_a_steering_keeps_its_own_record(planted_probes, tmp_path):
    steering = planted_probes.steering(k=1)
    assert tomlens.load_result(steering.save(tmp_path / "steering")).record == steering.record
