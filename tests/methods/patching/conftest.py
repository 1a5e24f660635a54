import pytest

from tomlens.engine.run import runner_choice


@pytest.fixture(params=["fast", "batched", "reference"])
def engine(request, monkeypatch):
    """The value of `engine` that gives each of the three runners in turn."""
    if request.param != "batched":
        return request.param
    monkeypatch.setattr(runner_choice, "_obstacle", lambda view: "this is a test")
    return "auto"
