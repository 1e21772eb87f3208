"""How metrics, numbers and tables are shown: in a terminal, CSV and Markdown."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raydialog.analysis.statistics import Estimate
from raydialog.terminal import printable, text_table

# Each metric's name in prose, and the decimals worth showing.
_METRICS = {
    "nll": ("NLL", 3),
    "bleu": ("BLEU", 2),
    "bleu2": ("BLEU-2", 2),
    "distinct1": ("distinct-1", 3),
    "distinct2": ("distinct-2", 3),
    "distinct_responses": ("distinct responses", 3),
    "unseen_bigrams": ("unseen bigrams", 3),
    "word_repeats": ("word repeats", 4),
    "length": ("length", 1),
    "sampled_reward": ("sampled reward", 3),
    "reference_reward": ("reference reward", 3),
    "train_reward": ("training reward", 3),
    "kl": ("KL", 3),
    "reply_kl": ("KL from the start", 2),
    "turns": ("turns", 1),
    "saturation": ("saturation epoch", 2),
    "epoch": ("epoch", 1),
    "step": ("step", 0),
}
MISSING = "–"
# Magnitudes outside this range are formatted in scientific notation.
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-6, 1e12
_ROUNDING_ERROR = 1e-14  # relative, of float64 arithmetic
Cell = str | float | Estimate


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, (metric, 3))[0]


def decimals(metric: str) -> int:
    return _METRICS.get(metric, (metric, 3))[1]


def number(value: float | Estimate, places: int, signed: bool = False) -> str:
    """Format `value` as "2.61" or, with its interval, "2.61 ± 0.04".

    `places` is the minimum number of decimals. A nonzero value is never formatted as zero,
    unless `places` is 0 or the value is negligible beside the other half of its `Estimate`.
    """
    mean, margin = (value.mean, value.margin) if isinstance(value, Estimate) else (value, math.nan)
    if not math.isfinite(mean):
        return MISSING
    sign = "+z" if signed else "z"
    if not math.isfinite(margin):
        return format(mean, sign + _choose_format([mean], places))
    style = _choose_format([mean, margin], places)
    return f"{mean:{sign}{style}} ± {margin:z{style}}"


def format_pair(first: float, second: float, min_decimals: int) -> tuple[str, str]:
    """Format two values alike, with enough digits to show a difference between them."""
    if not (math.isfinite(first) and math.isfinite(second)):
        return number(first, min_decimals), number(second, min_decimals)
    style = _choose_format([first, second], min_decimals)
    magnitude, difference = max(abs(first), abs(second)), abs(first - second)
    if difference > _ROUNDING_ERROR * magnitude:
        is_scientific = style.endswith("e")
        unit = 10.0 ** math.floor(math.log10(magnitude)) if is_scientific else 1
        digits = _count_decimals(difference / unit, int(style[1:-1]))
        style = f".{digits}{style[-1]}"
    return format(first, "z" + style), format(second, "z" + style)


def _choose_format(values: Sequence[float], min_decimals: int) -> str:
    """Return one format specification for `values`, with at least `min_decimals` decimals."""
    magnitude = max(map(abs, values))
    if magnitude >= _MAX_FIXED_POINT or (min_decimals and 0 < magnitude < _MIN_FIXED_POINT):
        return ".2e"
    negligible = min(_MIN_FIXED_POINT, magnitude / 1000)
    significant = [abs(value) for value in values if abs(value) > negligible]
    return f".{_count_decimals(min(significant), min_decimals) if significant else min_decimals}f"


def _count_decimals(magnitude: float, min_decimals: int) -> int:
    """Return `min_decimals`, or more decimals if the positive `magnitude` would round to zero."""
    if min_decimals and magnitude <= 0.5 * 10**-min_decimals:
        return -math.floor(math.log10(magnitude))
    return min_decimals


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else number(p, 3)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str], most: int = 4) -> str:
    """Join the first few items with semicolons, since the names of settings hold commas."""
    rest = f"; and {len(items) - most:,} more" if len(items) > most else ""
    return "; ".join(items[:most]) + rest


@dataclass(frozen=True)
class Column:
    key: str  # its header in CSV
    title: str
    places: int | None = None  # None for text
    signed: bool = False
    csv_only: bool = False  # for programs, where it would crowd a table that people read
    direction: int = 0  # 1 if the highest value is the best, -1 if the lowest, 0 if none is
    is_percentage: bool = False  # displays a fraction as a percentage

    def show(self, cell: Cell) -> str:
        if isinstance(cell, str):
            return printable(cell)
        if self.is_percentage and isinstance(cell, float) and math.isfinite(cell):
            return f"{min(cell, 0.999):.1%}" if cell < 1 else "100%"
        if self.key.endswith("_p") and isinstance(cell, float):
            return p_value(cell)
        return number(cell, self.places or 0, self.signed)


@dataclass(frozen=True)
class Table:
    """Text and numbers with their columns, which can be written in several forms."""

    name: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    marked: frozenset[int] = frozenset()  # the rows to look at first
    labels: int = 1  # how many of the first columns say what a row is about

    @property
    def shown_columns(self) -> list[Column]:
        return [column for column in self.columns if not column.csv_only]

    def shown(self) -> list[list[str]]:
        """The header, then each row, as text."""
        return [[printable(column.title) for column in self.shown_columns]] + [
            [c.show(cell) for c, cell in zip(self.columns, row, strict=True) if not c.csv_only]
            for row in self.rows
        ]

    def get_bold_cells(self) -> list[list[bool]]:
        """Return, in the shape of `shown()`, whether each cell is bold in an export.

        Bold cells are each column's best value, and the labels of the marked rows.
        """
        bold_rows = [
            self.marked if index < self.labels else self._find_best_rows(index)
            for index, column in enumerate(self.columns)
            if not column.csv_only
        ]
        return [[row in rows for rows in bold_rows] for row in range(-1, len(self.rows))]

    def _find_best_rows(self, column_index: int) -> frozenset[int]:
        """Return the rows with the column's best value, or none if all its values are equal."""
        scores = {}
        for row_index, row in enumerate(self.rows):
            cell = row[column_index]
            value = cell.mean if isinstance(cell, Estimate) else cell
            if not isinstance(value, str) and math.isfinite(value):
                scores[row_index] = self.columns[column_index].direction * value
        if len(set(scores.values())) < 2:
            return frozenset()
        best_score = max(scores.values())
        return frozenset(index for index, score in scores.items() if score == best_score)

    def head(self, most: int) -> "Table":
        """The marked rows, and the first others up to `most` in all."""
        order = sorted(range(len(self.rows)), key=lambda index: index not in self.marked)
        return self._only(sorted(order[:most]))

    def where(self, key: str, values: Sequence[str]) -> "Table":
        column = [column.key for column in self.columns].index(key)
        return self._only([index for index, row in enumerate(self.rows) if row[column] in values])

    def _only(self, kept: Sequence[int]) -> "Table":
        marked = frozenset(new for new, old in enumerate(kept) if old in self.marked)
        return replace(self, rows=[self.rows[index] for index in kept], marked=marked)

    def text(self) -> str:
        left = [place for place, column in enumerate(self.shown_columns) if column.places is None]
        lines = enumerate(text_table(self.shown(), left).split("\n"), start=-1)
        return "\n".join(("* " if index in self.marked else "  ") + line for index, line in lines)

    def markdown(self) -> str:
        def format_cell(text: str, is_bold: bool) -> str:
            escaped = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)
            return f"**{escaped}**" if is_bold and escaped else escaped

        header, *rows = [
            list(map(format_cell, line, bold, strict=True))
            for line, bold in zip(self.shown(), self.get_bold_cells(), strict=True)
        ]
        rule = ["---" if column.places is None else "--:" for column in self.shown_columns]
        return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *rows])

    def csv(self) -> str:
        """The table as CSV, at full precision, with a column for each end of an interval."""
        header = []
        for index, column in enumerate(self.columns):
            ranged = bool(self.rows) and isinstance(self.rows[0][index], Estimate)
            header += [column.key + end for end in (("", "_low", "_high") if ranged else ("",))]
        out = io.StringIO()
        csv.writer(out).writerows(
            [value for cell in row for value in _csv_values(cell)] for row in [header, *self.rows]
        )
        return out.getvalue()


def _csv_values(cell: Cell) -> list[str | float]:
    if isinstance(cell, str):
        text = printable(cell)
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        formula = text.startswith(tuple("=+-@")) and not re.fullmatch(r"-[\d.]+(e[-+]\d+)?", text)
        return ["'" + text if formula else text]
    if isinstance(cell, Estimate):
        return [
            value
            for end in (0, -cell.margin, cell.margin)
            for value in _csv_values(cell.mean + end)
        ]
    return [cell if math.isfinite(cell) else ""]
