from pathlib import Path

import numpy as np
import pytest
from pypdf import PdfReader

import tomlens
from tests.browser import needs_browser
from tests.samples import made_up_sweep
from tomlens import Sweep, TomlensError
from tomlens.plots.paper import fit_to_column
from tomlens.plots.theme import title_lines

SAVED = sorted((Path(__file__).parents[1] / "results" / "format_1").glob("*.tomlens"))


def large(layers, columns, strong, tokens=False):
    changes = np.random.default_rng(0).normal(0, 0.1, (12, layers, columns))
    changes[:, layers // 2, strong] += 3
    sweep = made_up_sweep(changes, np.linspace(3, 5, 12))
    if not tokens:
        return sweep
    data = sweep.data.rename(head="position")
    data = data.assign_coords(token=("position", [f" word{n}" for n in range(columns)]))
    arguments = sweep.record["arguments"] | {"site": "resid", "at": "each"}
    return Sweep(data, sweep.pairs, sweep.record | {"arguments": arguments})


@needs_browser
def test_a_pdf_has_the_width_of_a_column_and_its_caption(tmp_path):
    figure = large(80, 64, 7).plot()
    before = figure.to_dict()
    caption = tomlens.save_figure(figure, tmp_path / "a.pdf", colour_range=(-0.5, 0.5))
    (page,) = PdfReader(tmp_path / "a.pdf").pages
    assert page.mediabox.width / 72 == pytest.approx(3.3, abs=0.03)
    assert caption.startswith("head at the last token, denoising. toy: 12 pairs")
    assert caption.endswith("clip 1 cell.")
    assert "".join(caption.split()) in "".join(page.extract_text().split())
    assert figure.to_dict() == before


def test_300_tokens_fit_and_the_strongest_keep_their_labels():
    figure = large(12, 300, [41, 250], tokens=True).plot()
    assert figure.layout.width < 1400
    column, caption = fit_to_column(figure, 3.3, None, None, True)
    for drawn in (figure, column):
        layout = drawn.layout
        assert {"word41", "word250"} <= set(layout.xaxis.ticktext)
        pixels = (layout.width - layout.margin.l - layout.margin.r) / 300
        assert np.diff(layout.xaxis.tickvals).min() * pixels >= 12
    assert "Only the strongest" in caption


def test_white_stays_at_no_effect_in_a_lopsided_range():
    figure, _ = fit_to_column(large(4, 4, 1).plot(), 3.3, None, (-0.25, 1), False)
    cells = figure.data[0]
    assert (cells.zmin, cells.zmax, figure.layout.title.text) == (-0.25, 1, "")
    assert dict(cells.colorscale)[0.2] == "rgb(247, 247, 247)"


def test_models_of_two_sizes_share_a_figure():
    figure = tomlens.plot_sweeps({"small": large(12, 12, 1), "large": large(80, 64, 1)})
    column, _ = fit_to_column(figure, 6.8, None, (-1, 1), True)
    panels = list(column.select_traces({"type": "heatmap"}))
    assert [(np.shape(p.z), p.zmax) for p in panels] == [((12, 12), 1), ((80, 64), 1)]


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_every_figure_fits_a_column(path):
    figure = tomlens.load_result(path).plot()
    column, caption = fit_to_column(figure, 3.3, None, None, True)
    assert column.layout.width == 412
    assert all(line in caption for line in title_lines(figure))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.gif", {}, "End its name"),
        ("a.pdf", {"width": 600}, "in inches"),
        ("a.pdf", {"colour_range": 1}, "must be \\(low, high\\)"),
        ("a.pdf", {"colour_range": (1, -1)}, "from low to high"),
    ],
)
def test_bad_input(tmp_path, name, options, message):
    with pytest.raises(TomlensError, match=message):
        tomlens.save_figure(large(2, 2, 1).plot(), tmp_path / name, **options)
