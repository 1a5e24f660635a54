"""Nothing that tomlens did not write is replaced, unless the user asks."""

import os
import stat

import pandas as pd
import pytest

import tomlens
from tests.samples import transfers
from tomlens import TomlensError, stories

MINE = b"my own work\n"
WRITERS = {
    "a.tomlens": lambda r, path, **o: r["heads"].save(path, **o),
    "a.csv": lambda r, path, **o: r["heads"].to_csv(path, **o),
    "parts.csv": lambda r, path, **o: r["heads"].by("name").to_csv(path, **o),
    "a.xlsx": lambda r, path, **o: tomlens.write_pairs(transfers(2), path, **o),
    "a.jsonl": lambda r, path, **o: tomlens.write_questions(
        stories.questions(transfers(2)), path, **o
    ),
    "a.tsv": lambda r, path, **o: tomlens.write_statements(
        stories.statements(transfers(2)), path, **o
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_only_if_it_is_ours_or_on_request(results, tmp_path, name):
    path, write = tmp_path / name, WRITERS[name]
    path.write_bytes(MINE)
    with pytest.raises(TomlensError, match=r"not written by tomlens.*overwrite=True"):
        write(results, path)
    assert path.read_bytes() == MINE
    write(results, path, overwrite=True)
    assert path.read_bytes() != MINE
    write(results, path)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_an_export_that_the_user_has_edited_is_theirs(results, tmp_path, name):
    path = WRITERS[name](results, tmp_path / name)
    path.write_bytes(edited := path.read_bytes() + MINE)
    with pytest.raises(TomlensError, match="has been changed since"):
        WRITERS[name](results, path)
    assert path.read_bytes() == edited


def test_a_file_of_another_kind_is_never_replaced(results, tmp_path):
    heads = results["heads"]
    saved, written = (
        heads.save(tmp_path / "h.tomlens"),
        tomlens.write_pairs(transfers(2), tmp_path / "s.csv"),
    )
    before = saved.read_bytes(), written.read_bytes()
    for write, path in [
        (heads.save, tmp_path / "stories.xlsx"),
        (heads.to_csv, saved),
        (heads.save, written),
    ]:
        with pytest.raises(TomlensError, match="another kind of file"):
            write(path, overwrite=True)
    with pytest.raises(TomlensError, match="not written by tomlens as a table"):
        heads.to_csv(written)
    assert (saved.read_bytes(), written.read_bytes()) == before


def test_a_figure_is_checked_before_it_is_drawn(results, tmp_path):
    (tmp_path / "figure.pdf").write_bytes(MINE)
    with pytest.raises(TomlensError, match="overwrite=True"):
        tomlens.save_figure(results["heads"].plot(), tmp_path / "figure.pdf")


@pytest.mark.skipif(os.name == "nt", reason="needs modes and links")
def test_writing_keeps_the_mode_and_follows_a_link(results, tmp_path):
    real, link = results["heads"].save(tmp_path / "real.tomlens"), tmp_path / "link.tomlens"
    real.chmod(0o600)
    link.symlink_to(real)
    results["evaluation"].save(link)
    assert link.is_symlink()
    assert tomlens.load_result(real).verdict == results["evaluation"].verdict
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_controls_come_back_with_the_pairs(results, shared, tmp_path):
    loaded = tomlens.load_result(results["evaluation"].save(tmp_path / "e.tomlens"))
    assert [pair.controls["other"].corrupt for pair in loaded.pairs] == [
        pair.controls["other"].corrupt for pair in transfers(8)
    ]
    again = tomlens.evaluate(shared("llama", "bridge"), loaded.pairs)
    pd.testing.assert_frame_equal(again.to_frame(), results["evaluation"].to_frame())


@pytest.mark.parametrize("name", ["heads", "evaluation"])
def test_a_table_written_in_pieces_is_the_whole_table(results, tmp_path, monkeypatch, name):
    whole = results[name].to_csv(tmp_path / "whole.csv", per_pair=True).read_bytes()
    monkeypatch.setattr("tomlens.results.pair_result._ROWS_AT_ONCE", 3)
    assert results[name].to_csv(tmp_path / "pieces.csv", per_pair=True).read_bytes() == whole
    assert len(pd.read_csv(tmp_path / "pieces.csv")) == len(results[name].to_frame(per_pair=True))
