"""Tables as LaTeX, which pdflatex compiles in any document with no package.

pandas's own `to_latex` needs booktabs, and leaves characters such as "−" that stop pdflatex.
"""

import re
import unicodedata
from abc import abstractmethod
from typing import Any

import pandas as pd

from tomlens.errors import check_count, warn
from tomlens.results.display import as_text, decimals

# A tabular cannot break across pages, so a longer table is written as several.
_ROWS_PER_PAGE = 42
# A table with more characters in a row would overrun the page, and so is set in small type.
_WIDE = 60
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " pi rho sigma tau upsilon phi chi psi omega"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    # At the start of a row, these would be read as part of the line break before them.
    **{character: f"{{{character}}}" for character in "[*"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"`": r"\`{}", '"': r'\texttt{"}', "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}"},
    **{"−": "$-$", "×": r"$\times$", "±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$"},
    **{"→": r"$\rightarrow$", "←": r"$\leftarrow$", "≈": r"$\approx$", "≠": r"$\neq$"},
    **{"·": r"$\cdot$", "°": r"$^\circ$", "∞": r"$\infty$", "␣": r"\textvisiblespace{}"},
    **{"–": "{--}", "—": "{---}", "¿": "{?`}", "¡": "{!`}", "£": r"\pounds{}"},
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("ßæÆœŒøØłŁı", "ss ae AE oe OE o O l L i".split(), strict=True)  # noqa: SIM905
    },
    **{
        unicodedata.lookup(f"greek {case} letter {name.replace('mbda', 'mda')}"): f"$\\{name}$"
        for case, names in (("small", _GREEK), ("capital", _CAPITALS))
        for name in names.split()
    },
}
# Unicode's combining accents, and LaTeX's commands for them.
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvdc", strict=True))


class AsLatex:
    """Gives `to_latex` to a class that has a `display_table`."""

    @abstractmethod
    def display_table(self) -> pd.DataFrame:
        """The table that is shown when the object is printed."""

    def to_latex(
        self, *, caption: str | None = None, label: str | None = None, digits: int | None = None
    ) -> str:
        """The printed table as LaTeX, which needs no package. Any notes come first, as comments.

        Args:
            caption: A caption, as plain text. With a caption or a label, the `tabular` is put in a
                `table` environment.
            label: The name by which the document refers to the table.
            digits: The number of decimals, by default as printed. A p value has at least three.

        Returns:
            The source of the table.
        """
        notes = "".join(f"% {escape(note, set())}\n" for note in getattr(self, "notes", ()))
        return notes + latex_table(self.display_table(), caption, label, digits)


class Table(pd.DataFrame):
    """A pandas table whose `to_latex` compiles with no package, also after it is filtered."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def to_latex(  # type: ignore[override]
        self,
        *,
        caption: str | None = None,
        label: str | None = None,
        digits: int | None = None,
        index: bool | None = None,
    ) -> str:
        """As `Result.to_latex`. By default the `index` is written only if it has a name."""
        has_index = any(self.index.names) if index is None else index
        return latex_table(self.reset_index() if has_index else self, caption, label, digits)

    def _repr_html_(self) -> str | None:
        markup = super()._repr_html_()  # type: ignore[misc]
        return markup and as_text(markup)


def latex_table(
    frame: pd.DataFrame, caption: str | None, label: str | None, digits: int | None
) -> str:
    """Write a table as LaTeX. The two bounds of an interval share a column."""
    digits = decimals(frame) if digits is None else digits
    check_count("digits", digits, minimum=0)
    columns = _text_columns(frame, digits)
    unknown: set[str] = set()
    heading, *rows = (
        " & ".join(escape(text, unknown) for text in row) + r" \\"
        for row in zip(*(texts for _, texts in columns), strict=True)
    )
    titles = [] if caption is None else [rf"\caption{{{escape(caption, unknown)}}}"]
    titles += [] if label is None else [rf"\label{{{re.sub('[^A-Za-z0-9_:./ ]', '-', label)}}}"]
    pieces, width = [], sum(max(map(len, texts)) for _, texts in columns)
    for start in range(0, max(len(rows), 1), _ROWS_PER_PAGE):
        lines = [rf"\begin{{tabular}}{{{''.join(side for side, _ in columns)}}}", r"\hline"]
        lines += [heading, r"\hline", *rows[start : start + _ROWS_PER_PAGE], r"\hline"]
        lines += [r"\end{tabular}"]
        if width > _WIDE:
            lines = [r"{\footnotesize\setlength{\tabcolsep}{3pt}%", *lines[:-1], lines[-1] + "}"]
        if titles:
            opening = [r"\begin{table}[htbp]", r"\centering", *([] if start else titles)]
            lines = [*opening, *lines, r"\end{table}"]
        pieces.append("\n".join(lines) + "\n")
    if unknown:
        warn(
            f"pdflatex cannot set {''.join(sorted(unknown)[:10])!r}, so the table has code points "
            "such as [U+4E2D] in their place. Use names in Latin letters."
        )
    return "\n".join(pieces)


def escape(text: str, unknown: set[str]) -> str:
    """Text as LaTeX. A character that pdflatex lacks joins `unknown`, and shows as its code."""

    def convert(character: str) -> str:
        if character in _SYMBOLS or " " <= character <= "~":
            return _SYMBOLS.get(character, character)
        letters, *accents = re.split(
            "(?=[\u0300-\u036f])", unicodedata.normalize("NFKD", character)
        )
        if letters and letters != character and letters.isascii() and set(accents) <= set(_ACCENTS):
            letters = "".join(map(convert, letters))
            for accent in accents:
                letters = f"\\{_ACCENTS[accent]}{{{letters}}}"
            return letters
        unknown.add(character)
        return f"{{[}}U+{ord(character):04X}]"

    return "".join(map(convert, " ".join(unicodedata.normalize("NFC", text).split())))


def _text_columns(frame: pd.DataFrame, digits: int) -> list[tuple[str, list[str]]]:
    """Each column's alignment, and its heading followed by its cells, as plain text."""
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    values = [frame.iloc[:, place].infer_objects() for place in range(len(names))]
    cells = [_cells(name, column, digits) for name, column in zip(names, values, strict=True)]
    columns, place = [], 0
    while place < len(names):
        name, texts = names[place], cells[place]
        is_number = values[place].dtype.kind in "iuf"
        stem = name.removesuffix("low")
        if is_number and name.endswith("low") and names[place + 1 : place + 2] == [f"{stem}high"]:
            bounds = zip(texts, cells[place + 1], strict=True)
            texts = [f"[{low}, {high}]" if low else "" for low, high in bounds]
            follows_value = place > 0 and stem == f"{names[place - 1]}_"
            name = "95% CI" if follows_value else f"{stem.replace('_', ' ')}95% CI"
            place += 1
        columns.append(("r" if is_number else "l", ["p" if name == "p_value" else name, *texts]))
        place += 1
    return columns


def _cells(name: str, column: pd.Series, digits: int) -> list[str]:
    """The cells of one column as plain text."""
    if column.dtype.kind == "f" and not name.endswith(("low", "high")):
        # Counts become floats in a column that has gaps, and sizes are often given as floats.
        is_count = name in ("df1", "df2") or column.abs().max() > (1 if column.hasnans else 999)
        digits = 0 if is_count and (column.dropna().round(6) % 1 == 0).all() else digits

    def text(value: Any) -> str:
        if pd.isna(value) is True:
            return ""
        if not isinstance(value, float):
            return str(value)
        if name in ("p", "p_value"):
            return "<0.001" if value < 0.001 else f"{value:.{max(digits, 3)}f}"
        if column.dtype.kind != "f":
            return f"{value:g}"
        return f"{value:z.{digits}f}".replace("-", "−")

    return list(map(text, column.tolist()))
