import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tomlens
from tests.browser import needs_browser
from tests.samples import made_up_sweep
from tomlens import Pair, TomlensError
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title, token_label

GAPS = np.linspace(3, 5, 12)


@pytest.fixture
def sweep():
    changes = np.random.default_rng(0).normal(0, 0.1, (12, 3, 4))
    changes[:, 1, 2] += 2
    return made_up_sweep(changes, GAPS)


def test_a_heatmap_holds_the_effects_on_a_scale_centred_on_zero(sweep):
    figure = sweep.plot()
    cells, dots = figure.data
    assert_allclose(cells.z, sweep.effect)
    assert cells.zmax == -cells.zmin == abs(sweep.effect).max()
    assert (dots.x, dots.y) == ((2,), (1,))
    low, high = sweep.interval[1, 2].values
    assert f"{sweep.effect[1, 2].item():.3f} [{low:.3f}, {high:.3f}]" in cells.hovertext[1][2]
    assert "toy: 12 pairs, both sides right 100%" in figure.layout.title.text
    assert "hook_z" in figure.layout.yaxis.title.text


def test_a_gap_around_zero_plots_raw():
    sweep = made_up_sweep(np.ones((12, 2, 2)), GAPS - 3.9)
    cells = sweep.plot().data[0]
    assert_allclose(cells.z, 1)
    assert "raw" in cells.colorbar.title.text


def test_repeated_tokens_keep_their_own_columns(results):
    figure = results["tokens"].plot()
    labels = figure.layout.xaxis.ticktext
    assert labels.count("the") == 3
    assert figure.data[0].x == figure.layout.xaxis.tickvals == tuple(range(len(labels)))
    assert "token 4 key" in figure.data[0].hovertext[0][4]


def test_sweeps_side_by_side_share_one_scale(sweep):
    weak = made_up_sweep(np.full((12, 3, 4), 0.1), GAPS)
    panels = list(tomlens.plot_sweeps({"a": sweep, "b": weak}).select_traces({"type": "heatmap"}))
    assert {(panel.zmin, panel.zmax) for panel in panels} == {(-panels[0].zmax, panels[0].zmax)}
    assert_allclose(panels[1].z, weak.effect)


def test_heads_by_span_get_a_panel_for_each_span(results):
    figure = results["heads by span"].plot()
    assert [note.text for note in figure.layout.annotations] == ["at place", "at cue", "at last"]
    assert figure.layout.yaxis.ticktext == (0, 2)


def test_a_line_has_its_band(sweep):
    band, line = sweep.plot("layers").data[4:6]
    assert_allclose(line.y, sweep.effect[:, 2])
    assert_allclose(band.y, [*sweep.interval[:, 2, 1], *sweep.interval[::-1, 2, 0]])


def test_top_heads_stand_beside_their_control(sweep):
    control = made_up_sweep(np.random.default_rng(1).normal(size=(12, 3, 4)), GAPS)
    figure = sweep.plot("top", k=3, control=control)
    ours, theirs = figure.data
    assert figure.layout.xaxis.ticktext[0] == "1.2"
    assert_allclose(theirs.y, [control.effect[cell] for cell in map(tuple, sweep.top(3))])
    assert_allclose(ours.y[0] + ours.error_y.array[0], sweep.interval[1, 2, 1])
    with pytest.raises(TomlensError, match="kind of plot"):
        sweep.plot("pie")


def test_every_result_breaks_down_into_a_figure(results):
    for name, result in results.items():
        parts = result.by("wording" if name == "ceiling" else "name")
        assert all(str(value) in parts.plot().to_json() for value in parts)
        assert all(str(value) in parts._repr_html_() for value in parts)


def test_users_text_stays_text(shared):
    model, name = shared("llama", "bridge"), "<b>$x$</b>"
    pair = Pair("Anna <i> $5 $6", "Ben <i> $5 $6", "box", "bag", {name: "<i>"}, meta={"k": name})
    sweep = tomlens.patch(model, [pair], "resid", at="spans")
    evaluation = tomlens.evaluate(model, [pair], controls={name: [pair]})
    figures = [sweep.plot(kind) for kind in ("heatmap", "layers", "top")]
    figures += [evaluation.plot(), sweep.by("k").plot(), tomlens.show_alignment(model, pair)]
    for figure in figures:
        assert "&lt;b&gt;&#36;x&#36;&lt;/b&gt;" in str(figure.to_dict())
        assert "$" not in str(figure.to_dict())
    for result in (sweep, evaluation, sweep.top(6), sweep.by("k")):
        assert "&lt;b&gt;" in result._repr_html_()
        assert "<b>" not in result._repr_html_()


@needs_browser
@pytest.mark.parametrize(("suffix", "mark"), [("png", b"PNG"), ("svg", b"<svg")])
@pytest.mark.slow
def test_a_figure_saves_as_an_image(sweep, tmp_path, suffix, mark):
    tomlens.save_figure(sweep.plot(), tmp_path / f"figure.{suffix}")
    assert mark in (tmp_path / f"figure.{suffix}").read_bytes()[:8]


def test_a_series_that_the_first_section_lacks_is_in_the_legend():
    row = {"unit": "share", "name": "a", "value": 0.5, "low": 0.4, "high": 0.6, "chance": 0.5}
    series = {name: pd.DataFrame([row | {"section": name}]) for name in ("first", "second")}
    figure = forest(series, Title("", []))
    assert [trace.name for trace in figure.data if trace.showlegend and trace.x] == list(series)


def test_a_right_to_left_token_cannot_turn_an_arrow_round():
    assert [token_label(token) for token in (" שלום", " box")] == ["\u2068שלום\u2069", "box"]
