"""Tables in LaTeX that need only booktabs, and fit the pages of a one-column article."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydialog.analysis.formats import Table

# Widths are in ems of \footnotesize, in which an article of 10, 11 or 12 pt is at least 38.9 wide.
_PAGE, _GAP = 38.5, 0.7
_WIDEST_LABELS, _WIDEST_TEXT = 18, 11
_MAX_LINE_COUNT = 40  # A 12 pt article has 45 lines of \footnotesize on a page.
_BOLD, _WIDEST_LETTER = 1.15, 1.1
_WIDTHS = {".": 0.28, ",": 0.28, " ": 0.34, "m": 0.84} | dict.fromkeys("0123456789", 0.5)
_WIDTHS |= dict.fromkeys("ijlfrst-", 0.38) | dict.fromkeys("↑↓/", 0.52)
_WIDTHS |= dict.fromkeys("MW", _WIDEST_LETTER)

_ESCAPES = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[*"}  # after \\ these would be read as its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "α": r"$\alpha$",
        "±": r"$\pm$",
        "−": "$-$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "–": "--",
    }
)


@dataclass(frozen=True)
class _Column:
    alignment: str
    width: float
    cells: Sequence[str]
    """Its header, and then a cell for each row, all in LaTeX."""
    line_counts: Sequence[int]
    """An upper estimate of the height of each cell, in lines."""


def latex(table: Table) -> str:
    """Return `table` in LaTeX, with each column's best value in bold.

    A table that is too wide has its intervals under their means. If that is not enough, it is split
    into several tables that repeat the label columns. A table that is taller than a page is split
    into several that repeat the header.
    """
    blocks = _blocks(table, stacked=False)
    if len(blocks) > 1:
        blocks = _blocks(table, stacked=True)
    tabulars = "\\par\\medskip\\noindent\n".join(
        _tabular(block, rows) for block in blocks for rows in _paginate_rows(block)
    )
    start = rf"{{\footnotesize\setlength{{\tabcolsep}}{{{_GAP / 2}em}}\noindent"
    return f"% Needs \\usepackage{{booktabs}}.\n{start}\n{tabulars}}}\n"


def _blocks(table: Table, stacked: bool) -> list[list[_Column]]:
    texts = list(zip(*table.shown(), strict=True))
    bold_cells = zip(*table.get_bold_cells(), strict=True)
    columns = list(zip(table.shown_columns, texts, bold_cells, strict=True))
    labels = [
        _text(cells, bold, _WIDEST_LABELS / table.labels)
        for _, cells, bold in columns[: table.labels]
    ]
    room, others = _PAGE - _span(labels), len(texts) - len(labels)
    blocks = [[*labels]]
    for column, cells, bold in columns[len(labels) :]:
        if column.places is None:
            made = _text(cells, bold, max(min(room, _WIDEST_TEXT), room / others - _GAP))
        else:
            made = _numbers(cells, bold, stacked)
        if _span([*blocks[-1], made]) - _GAP > _PAGE:
            blocks.append([*labels])
        blocks[-1].append(made)
    return blocks


def _text(cells: Sequence[str], bold: Sequence[bool], widest: float) -> _Column:
    """A column of text, which wraps if it is wider than `widest`."""
    width = max(map(_width, cells, bold, strict=True))
    if width <= widest:
        return _Column("l", width, list(map(_escaped, cells, bold, strict=True)), [1] * len(cells))
    start = rf"\parbox[t]{{{widest:.1f}em}}{{\raggedright "
    boxes = [
        start + _breakable(cell, is_bold, widest) + r"\strut}"
        for cell, is_bold in zip(cells, bold, strict=True)
    ]
    # Ragged lines are assumed to be two thirds full.
    line_counts = [
        1 if cell_width <= widest else math.ceil(1.5 * cell_width / widest)
        for cell_width in map(_width, cells, bold, strict=True)
    ]
    return _Column("l", widest, boxes, line_counts)


def _breakable(text: str, is_bold: bool, widest: float) -> str:
    """Let a word that is too wide, such as a path, break after a sign, or else where it must."""
    letters = max(int(widest / _WIDEST_LETTER) - 1, 1)
    piece = re.compile(rf"(?=.)[^\W_]{{0,{letters}}}[\W_]?")
    words = (
        [word] if _width(word, is_bold) <= widest else piece.findall(word) for word in text.split()
    )
    broken = " ".join(r"\allowbreak{}".join(map(_escaped, pieces)) for pieces in words)
    return rf"\textbf{{{broken}}}" if is_bold else broken


def _numbers(cells: Sequence[str], bold: Sequence[bool], stacked: bool) -> _Column:
    header, *numbers = cells
    titles = re.findall(r"(?=[^ ])[^ /_]{0,14}[/_]?(?: [↑↓])?", header)
    width, made = max(map(_width, titles)), [_stack(list(map(_escaped, titles)), "b")]
    for cell, is_bold in zip(numbers, bold[1:], strict=True):
        mean, sign, margin = cell.replace("-", "−").partition(" ± ")
        parts = [_escaped(mean, is_bold), *[rf"{{\scriptsize$\pm${margin}}}"] * bool(sign)]
        widths = _width(mean, is_bold), 0.95 * _width(sign.strip() + margin)
        made.append(_stack(parts, "t") if stacked else "".join(parts))
        width = max(width, max(widths) if stacked else sum(widths))
    line_counts = [len(titles), *(2 if stacked and " ± " in cell else 1 for cell in numbers)]
    return _Column("r", width, made, line_counts)


def _stack(lines: Sequence[str], anchor: str) -> str:
    joined = r"\\".join(lines)
    start = rf"\begin{{tabular}}[{anchor}]{{@{{}}r@{{}}}}"
    return joined if len(lines) == 1 else rf"{start}{joined}\end{{tabular}}"


def _paginate_rows(columns: Sequence[_Column]) -> Iterator[slice]:
    """Yield consecutive slices of the rows that each fit on a page with the header."""
    cell_heights = zip(*(column.line_counts for column in columns), strict=True)
    header_height, *row_heights = map(max, cell_heights)
    start_index, line_count = 0, header_height
    for index, row_height in enumerate(row_heights):
        if line_count + row_height > _MAX_LINE_COUNT and index > start_index:
            yield slice(start_index, index)
            start_index, line_count = index, header_height
        line_count += row_height
    yield slice(start_index, None)


def _tabular(columns: Sequence[_Column], row_slice: slice) -> str:
    lines = zip(*(column.cells for column in columns), strict=True)
    header, *rows = [" & ".join(line) + r" \\" for line in lines]
    start = rf"\begin{{tabular}}{{@{{}}{''.join(column.alignment for column in columns)}@{{}}}}"
    return "\n".join(
        [
            start,
            r"\toprule",
            header,
            r"\midrule",
            *rows[row_slice],
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )


def _escaped(text: str, is_bold: bool = False) -> str:
    escaped = text.translate(_ESCAPES)
    return rf"\textbf{{{escaped}}}" if is_bold else escaped


def _span(columns: Sequence[_Column]) -> float:
    return sum(column.width + _GAP for column in columns)


def _width(text: str, is_bold: bool = False) -> float:
    """About how wide Computer Modern sets the text, erring on the wide side."""
    widths = (_WIDTHS.get(c, 0.52 if c.islower() and c != "w" else 0.8) for c in text)
    return sum(widths) * (_BOLD if is_bold else 1)
