"""How results print, in a terminal and in Jupyter."""

import html
from abc import ABC, abstractmethod

import pandas as pd

from pymc_exact.errors import printable

_MOST_ROWS = 40


class Tabular(ABC):
    """An object that shows as a title, a table and some notes."""

    @abstractmethod
    def _describe(self) -> tuple[str, pd.DataFrame, list[str]]: ...

    def __repr__(self) -> str:
        title, table, notes = self._describe()
        return "\n".join(
            [
                printable(title),
                "",
                as_text(table, _MOST_ROWS),
                *[""][: len(notes)],
                *map(printable, notes),
            ]
        )

    def _repr_html_(self) -> str:
        title, table, notes = self._describe()
        # The classes keep MathJax away from names that contain dollar signs.
        return "".join(
            [
                '<div class="tex2jax_ignore mathjax_ignore">',
                f"<p><b>{html.escape(title)}</b></p>",
                as_html(table, _MOST_ROWS),
                *(f"<p>{html.escape(note)}</p>" for note in notes),
                "</div>",
            ]
        )


def _number(value: float) -> str:
    """Five significant digits, and every digit before the point."""
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e16 else f"{value:.5g}"


def as_text(table: pd.DataFrame, most_rows: int | None = None) -> str:
    """A table with numbers aligned right and words aligned left."""
    shown = table.iloc[:most_rows].reset_index()
    columns = []
    for name, values in shown.items():
        numeric = pd.api.types.is_numeric_dtype(values)
        cells = ["" if name == "index" else str(name), *map(_number if numeric else str, values)]
        cells = list(map(printable, cells))
        width = max(map(len, cells))
        columns.append([(c.rjust if numeric else c.ljust)(width) for c in cells])
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    if len(shown) < len(table):
        lines.append(f"... and {len(table) - len(shown):,} more rows")
    return "\n".join(lines)


def as_html(table: pd.DataFrame, most_rows: int | None = None) -> str:
    """A table with all its text escaped."""
    return table.to_html(max_rows=most_rows, float_format=_number, border=0)
