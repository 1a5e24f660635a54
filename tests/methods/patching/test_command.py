import sys

import pytest

import tomlens
from tomlens.cli.main import main


def test_the_command_adds_sweeps_of_mlps_and_neurons(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(tomlens.planted, "belief_model", lambda **_: planted)
    flags = ["--model", "planted", "--n", "2", "--window", "2", "--neurons", "4"]
    monkeypatch.setattr(sys, "argv", ["tomlens", "patch", *flags, "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert len(tomlens.load_result(tmp_path / "neurons.tomlens").verified) == 4
    assert tomlens.load_result(tmp_path / "mlps.tomlens").top(1)[0].layers == (1, 2)
    assert "L2N" in (tmp_path / "index.html").read_text(encoding="utf-8")
