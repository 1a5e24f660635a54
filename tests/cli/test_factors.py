"""`tomlens evaluate --factor`."""

from dataclasses import replace

import pandas as pd

import tomlens
from tests.cli.test_cli import run


def test_effects_are_written_and_an_empty_cell_is_refused_first(planted, monkeypatch, tmp_path):
    metas = [{"a": "xy"[n % 2], "b": "pq"[n // 4], "c": "uv"[n % 2]} for n in range(8)]
    pairs = [
        replace(p, controls=None, meta=m) for p, m in zip(planted.pairs(8), metas, strict=True)
    ]
    file, out = tomlens.write_pairs(pairs, tmp_path / "stories.csv"), tmp_path / "out"
    common = "--model", "planted", "--stories", file, "--out", out, "--factor", "a", "--factor"
    assert "empty cell" in run(monkeypatch, *common, "c", command="evaluate")
    assert not out.exists()
    assert run(monkeypatch, *common, "b", command="evaluate") == 0
    assert pd.read_csv(out / "effects.csv")["term"].tolist() == ["a", "b", "a × b"] * 2
