"""Time and peak memory for ten times the input, and for files that are past a limit. Linux only.

Each figure comes from a new process, which first runs the job at a tiny size to load its imports.
"""

import argparse
import gzip
import resource
import statistics
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import xarray as xr
from workload import describe_machine, make_pairs, resident, timed_with_peak

import tomlens
from tomlens.errors import quietly

Job = Callable[[], Any]
LONG_CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The address space that a process may add while it refuses a file.
CAP = 500e6


def transcripts(folder: Path, n: int) -> Job:
    blocks = (f"Ada: I need water, {i}.\nBo: I need wood.\nAda: Then we agree.\n" for i in range(n))
    (path := folder / "talks.txt").write_text("\n".join(blocks))
    return partial(tomlens.read_dialogues, path)


def made_up_sweep(pairs: int, layers: int, heads: int) -> tomlens.Sweep:
    """A real result's record, with random scores of any shape."""
    planted = tomlens.planted.belief_model()
    real, rng = tomlens.patch(planted.model, planted.pairs(2), "head"), np.random.default_rng(0)
    stimuli = [
        tomlens.Pair(p.clean, p.corrupt, p.answer, p.foil, group=n, meta={"item": f"item {n // 2}"})
        for n, p in enumerate((make_pairs(100) * pairs)[:pairs])
    ]
    sides = ("clean", "corrupt", "clean_margin", "corrupt_margin")
    data = xr.Dataset(
        {name: ("pair", rng.normal(size=pairs)) for name in sides}
        | {"scores": (("pair", "layer", "head"), rng.normal(size=(pairs, layers, heads)))},
        {"pair": range(pairs), "layer": range(layers), "head": range(heads)},
    )
    groups = "pair", [str(pair.group) for pair in stimuli]
    return tomlens.Sweep(data.assign_coords(group=groups), stimuli, real.record)


def breakdown(_: Path, n: int) -> Job:
    return partial(made_up_sweep(2 * n, 12, 12).by, "item")


def export(folder: Path, n: int) -> Job:
    return partial(made_up_sweep(n, 80, 64).to_csv, folder / "scores.csv", per_pair=True)


def long_pair(tokens: int) -> tuple[Any, tomlens.Pair]:
    model, filler = (
        tomlens.load_model(LONG_CONTEXT, dtype="float32"),
        "The rain fell. " * (tokens // 4 - 1),
    )
    for weight in model.parameters():
        weight.detach().sum()  # weights mapped from disk count only once touched
    return model, tomlens.Pair(f"Anna: {filler}in the", f"Ben: {filler}in the", "box", "bag")


def attention(_: Path, n: int) -> Job:
    model, pair = long_pair(n)
    return partial(tomlens.attention, model, [pair], to="all", progress=False)


def attention_figure(_: Path, n: int) -> Job:
    model, pair = long_pair(n)
    return lambda: tomlens.show_attention(model, pair, (15, 3)).to_json()


def workbook(path: Path, rows: Iterable[bytes] = (), after: bytes = b"") -> Job:
    """A table of one pair, with more rows and other XML added to its sheet."""
    book = openpyxl.Workbook()
    book.worksheets[0].append(["clean", "corrupt", "answer", "foil"])
    book.worksheets[0].append(["Anna", "Ben", "box", "bag"])
    book.save(plain := path.with_stem("plain"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as made:
        for name in source.namelist():
            start, end, rest = source.read(name).partition(b"</sheetData>")
            with made.open(name, "w") as part:
                part.write(start)
                part.writelines([*rows, end, after, rest] if end else [])
    return partial(tomlens.read_pairs, path)


def merged(folder: Path, n: int) -> Job:
    ranges = b'<mergeCells><mergeCell ref="F1:Z%d"/></mergeCells>' % n
    return workbook(folder / "merged.xlsx", after=ranges)


def wide_sheet(folder: Path) -> Job:
    """A million rows that reach column 21, which is just past 20 million cells."""
    row = b'<row r="%d"><c r="A%d"><v>1</v></c><c r="U%d"><v>1</v></c></row>'
    return workbook(folder / "wide.xlsx", (row % (n, n, n) for n in range(3, 1_000_000)))


def large_archive(folder: Path) -> Job:
    with gzip.open(path := folder / "large.jsonl.gz", "wb", compresslevel=1) as file:
        file.writelines([b" " * 10**7] * 200)
    return partial(tomlens.read_pairs, path)


def large_table(folder: Path) -> Job:
    with (path := folder / "large.csv").open("wb") as file:
        file.truncate(501_000_000)
    return partial(tomlens.read_pairs, path)


GROWING = {
    "`read_dialogues`, transcripts": (transcripts, 2_000),
    "`.by`, values": (breakdown, 200),
    "`to_csv(per_pair=True)` of 80 × 64 heads, pairs": (export, 100),
    "`attention`, tokens": (attention, 180),
    "`show_attention`, tokens": (attention_figure, 180),
    "`read_pairs`, rows of 21 merged columns": (merged, 100_000),
}
REFUSED = {
    "A sheet of 21 million cells": wide_sheet,
    "A .jsonl.gz that unpacks to 2 GB": large_archive,
    "A CSV of 501 MB": large_table,
}


def measure(make: Callable[[Path, int], Job], n: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, quietly():
        make(Path(folder), 8)()
        return timed_with_peak(make(Path(folder), n))


def measure_refusal(make: Callable[[Path], Job]) -> tuple[float, float]:
    def refused() -> None:
        try:
            job()
        except tomlens.TomlensError as error:
            if "over the limit" in str(error):
                return
        raise SystemExit("The file was not refused for its size.")

    with tempfile.TemporaryDirectory() as folder:
        job = make(Path(folder))
        resource.setrlimit(resource.RLIMIT_AS, (int(resident("VmSize") * 1e6 + CAP), -1))
        return timed_with_peak(refused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the name of the jobs to run")
    args = parser.parse_args()
    print(f"{describe_machine()}\n")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:

        def median(*call: Any) -> list[float]:
            runs = [pool.submit(*call).result() for _ in range(args.repeats)]
            return list(map(statistics.median, zip(*runs, strict=True)))

        print(
            "| Job, and what grows | Input | Ten times the input | Time | Memory |\n"
            "|---|---|---|---|---|"
        )
        for name, (make, n) in GROWING.items():
            if args.only in name:
                (s, mb), (more_s, more_mb) = (median(measure, make, size) for size in (n, 10 * n))
                memory = f"{more_mb / mb:.1f}×" if mb >= 1 else "From under 1 MB"
                print(
                    f"| {name} | {n:,}: {s:.2f} s, {mb:.0f} MB | {more_s:.2f} s, {more_mb:.0f} MB "
                    f"| {more_s / s:.1f}× | {memory} |",
                    flush=True,
                )
        print("\n| File | Refused after | Memory |\n|---|---|---|")
        for name, make_file in REFUSED.items():
            if args.only in name:
                seconds, peak = median(measure_refusal, make_file)
                print(f"| {name} | {seconds:.2f} s | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
