"""Measure how often each interval covers the truth, and how often each verdict errs."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.calibration import designs, intervals, verdicts
from benchmarks.calibration.intervals import SIZES

PAGE = Path(__file__).parents[2] / "docs" / "calibration.md"
POWER_AT = 16


def of_intervals(runs: int, only: str) -> Iterator[str]:
    yield f"| Interval | Covers, groups: {' | '.join(map(str, SIZES))} | Power at {POWER_AT} |"
    yield "|---" * 6 + "|"
    for one in (one for one in intervals.INTERVALS if only in one.name):
        found = {n: intervals.measure(one, n, runs) for n in one.sizes}
        cells = [f"{found[n][0]:.1%}" if n in found else "" for n in SIZES]
        yield f"| {one.name} | {' | '.join(cells)} | {found[POWER_AT][1]:.0%} |"


def of_verdicts(runs: int, only: str) -> Iterator[str]:
    yield "| Test or verdict | Null | Scenarios | Runs | False positives | Power |"
    yield "|---" * 6 + "|"
    for one in (one for one in verdicts.VERDICTS if only in one.name):
        count = round(runs * one.runs)
        wrong, power = verdicts.measure(one, count, False), verdicts.measure(one, count // 5, True)
        yield f"| {one.name} | {one.null} | {one.size} | {count} | {wrong:.1%} | {power:.0%} |"


TABLES = {"intervals": of_intervals, "verdicts": of_verdicts, "plans": designs.of_plans}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--only", default="", help="a part of the names of the rows to run")
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE.name}")
    args = parser.parse_args()
    for name in args.tables:
        lines = []
        for line in TABLES[name](args.runs, args.only):
            print(line, flush=True)
            lines.append(f"{line}\n")
        if args.write and not args.only:
            marked = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
            page = PAGE.read_text(encoding="utf-8")
            page = re.sub(marked, "".join(lines), page, count=1, flags=re.DOTALL)
            PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
