import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from safetensors.numpy import save_file

import tomlens
from tests.samples import made_up_sweep
from tomlens import Pair, TomlensError
from tomlens.results import storage


def test_every_result_comes_back_whole(results, tmp_path):
    for name, result in results.items():
        loaded = tomlens.load_result(result.save(tmp_path / "new folder" / f"{name}.tomlens"))
        assert type(loaded) is type(result)
        assert loaded.record == result.record
        xr.testing.assert_identical(loaded.data, result.data)
        for per_pair in (False, True):
            pd.testing.assert_frame_equal(
                *(r.to_frame(per_pair=per_pair) for r in (loaded, result))
            )
        assert [(p.clean, p.spans) for p in loaded.pairs] == [
            (p.clean, p.spans) for p in result.pairs
        ]
        assert (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
        assert loaded.plot().to_json() == result.plot().to_json()


def test_probes_answers_and_studies_come_back_whole(planted, planted_probes, rescue, tmp_path):
    questions = tomlens.stories.questions(planted.pairs(3))
    answers = [
        tomlens.evaluate(planted.model, questions, method=m) for m in ("likelihood", "generation")
    ]
    for result in (planted_probes.view("oracle"), rescue, *answers):
        loaded = tomlens.load_result(result.save(tmp_path / "result.tomlens"))
        assert (type(loaded), loaded.record, loaded.items) == (
            type(result),
            result.record,
            result.items,
        )
        xr.testing.assert_identical(loaded.data, result.data)
        assert (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
        assert loaded.plot().to_json() == result.plot().to_json()
        assert loaded.by("wording").plot().to_json() == result.by("wording").plot().to_json()


@pytest.mark.parametrize("kind", ["sweep", "difference", "evaluation", "validation"])
def test_files_of_format_1_open(kind):
    """These files must never be written again: they stand for what users have saved."""
    path = Path(__file__).parent / "format_1" / f"{kind}.tomlens"
    result = tomlens.load_result(path)
    expected = pd.read_csv(path.with_suffix(".csv")).select_dtypes("number")
    found = result.to_frame(per_pair=True)[expected.columns]
    np.testing.assert_allclose(found.to_numpy(float), expected.to_numpy(float), rtol=1e-6)
    assert result.plot().data


@pytest.mark.parametrize(
    "kind",
    [
        "probes",
        "answers",
        "study",
        "steering",
        "readings",
        "attribution",
        "circuit",
        "subspace",
        "overview",
        *("behaviour", "robustness", "localization", "selection", "mask"),
        *("ablation_study", "across_models"),
        *("screened", "steered", "trace", "replies", "controls", "adapter"),
        *("edges", "tested_edges", "evaluation_difference", "erasure"),
    ],
)
def test_further_files_of_format_1_open(kind):
    path = Path(__file__).parent / "format_1" / f"{kind}.tomlens"
    result = tomlens.load_result(path)
    expected = pd.read_csv(path.with_suffix(".csv")).select_dtypes("number")
    # Intervals are computed from what is stored, and may be corrected. Their tests are elsewhere.
    expected = expected.loc[:, ~expected.columns.str.fullmatch(r"(.*_)?(low|high)")]
    table = result.to_frame(k=6) if kind == "edges" else result.to_frame()
    found = table[expected.columns].astype(float)
    np.testing.assert_allclose(found, expected.to_numpy(float), rtol=1e-5, atol=1e-9)
    assert result.plot().data


def test_a_saved_steering_still_steers_its_model(planted):
    steering = tomlens.load_result(Path(__file__).parent / "format_1" / "steering.tomlens")
    pair = planted.pairs(1)[0]
    assert tomlens.generate(planted.model, pair.corrupt, edits=steering) == [f" {pair.answer}."]


def test_a_saved_mask_still_ablates_its_model():
    planted = tomlens.planted.localizer_model()
    mask = tomlens.load_result(Path(__file__).parent / "format_1" / "selection.tomlens")
    study = tomlens.localizers.study(planted.model, mask, **planted.sets, n_random=0)
    assert study.verdict == "integration"


def test_opening_and_plotting_need_no_torch(results, tmp_path):
    code = (
        "import sys, tomlens; tomlens.load_result(sys.argv[1]).plot(); "
        "print('torch' in sys.modules)"
    )
    path = results["difference"].save(tmp_path / "result.tomlens")
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"


def test_any_cut_or_flipped_bit_is_noticed(results, tmp_path):
    path = results["layers"].save(tmp_path / "result.tomlens")
    content = path.read_bytes()
    damaged = [content[:length] for length in (0, 4, 100, len(content) - 1)]
    for index in range(0, len(content), 23):
        damaged.append(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
    for bad in damaged:
        path.write_bytes(bad)
        with pytest.raises(TomlensError, match=r"result\.tomlens"):
            tomlens.load_result(path)


def test_other_files_are_named_for_what_they_are(results, tmp_path, monkeypatch):
    save_file({"weight": np.zeros(2)}, tmp_path / "model.safetensors")
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT_VERSION", 2)
        results["layers"].save(tmp_path / "later")
    messages = {"model.safetensors": "not a tomlens result", "later": "Upgrade", "none": "no file"}
    for name, message in messages.items():
        with pytest.raises(TomlensError, match=message):
            tomlens.load_result(tmp_path / name)
    with pytest.raises(TomlensError, match="to_csv"):
        results["layers"].save(tmp_path / "table.csv")


def test_a_failed_save_keeps_the_old_file(results, tmp_path, monkeypatch):
    path = results["layers"].save(tmp_path / "result.tomlens")
    before = path.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        results["heads"].save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_exported_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    pair = Pair("=SUM(A1)", " @é", "-1", "+x", group="=g", meta={"note": "=1", "n": np.int64(3)})
    sweep = made_up_sweep(np.full((1, 1, 2), -1.5), [2.0], [pair])
    row = pd.read_csv(sweep.to_csv(tmp_path / "scores.csv", per_pair=True)).iloc[0]
    texts = row[["clean_prompt", "corrupt_prompt", "answer", "foil", "group", "meta.note"]]
    assert texts.tolist() == ["'=SUM(A1)", "' @é", "'-1", "'+x", "'=g", "'=1"]
    assert (row["scores"], row["meta.n"]) == (-2.5, 3)
    assert pd.read_csv(sweep.to_csv(tmp_path / "cells.csv"))["effect"].tolist() == [-0.75, -0.75]
