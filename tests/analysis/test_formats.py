import csv
import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.analysis.formats import Column, Table, format_pair, number
from raydialog.analysis.report.latex import latex
from raydialog.analysis.statistics import Estimate


def table(text):
    columns = [Column("setting", "α"), Column("reward", "reward", 1)]
    return Table("t", columns, [[text, Estimate(-4.0, 0.5, 3)]])


def test_csv_has_numbers_and_no_formulas():
    rows = list(csv.reader(io.StringIO(table("=SUM(A1:A9)").csv())))
    assert rows[0] == ["setting", "reward", "reward_low", "reward_high"]
    assert rows[1] == ["'=SUM(A1:A9)", "-4.0", "-4.5", "-3.5"]


def test_markdown_and_latex_show_markup_as_text():
    assert table("a|<b>_").markdown().splitlines()[2] == r"| a\|\<b\>\_ | -4.0 ± 0.5 |"
    assert r"5\% \textbackslash{}x\_ & $-$4.0{\scriptsize$\pm$0.5} \\" in latex(table(r"5% \x_"))


@given(st.text('=+-@ \t\r\n\x1b",a'))
def test_any_text_stays_in_its_cell(text):
    _, row = csv.reader(io.StringIO(table(text).csv()))
    assert len(row) == 4 and not row[0].startswith(tuple("=+-@\t\r"))
    assert [line.isprintable() for line in table(text).text().split("\n")] == [True, True]


def test_a_shortened_table_keeps_its_marked_row():
    long = Table("t", [Column("n", "n")], [[str(n)] for n in range(9)], frozenset({7}))
    assert long.head(3).text().splitlines() == ["  n", "  0", "  1", "* 7"]


@pytest.mark.parametrize(
    ("mean", "margin", "expected"),
    [
        (0.56, 0.04, "+0.560 ± 0.040"),
        (5.6e-10, 4e-11, "+5.60e-10 ± 4.00e-11"),
        (5.6e29, 4e28, "+5.60e+29 ± 4.00e+28"),
        (1e7 + 0.5, 0.04, "+10000000.500 ± 0.040"),
        (0.0002, 0.01, "+0.0002 ± 0.0100"),
        (2e-6, 4e-7, "+0.0000020 ± 0.0000004"),
        (0.5, 1e-17, "+0.500 ± 0.000"),
        (0, 0, "+0.000 ± 0.000"),
    ],
)
def test_estimate_is_readable_at_every_scale(mean, margin, expected):
    assert number(Estimate(mean, margin, 3), 3, signed=True) == expected


@given(st.floats(1e-300, 1e300), st.floats(0, 0.9) | st.just(math.nan))
def test_nonzero_difference_is_never_formatted_as_zero(mean, relative_margin):
    text = number(Estimate(mean, relative_margin * mean, 3), 3, signed=True)
    assert float(text.split(" ± ")[0]) == pytest.approx(mean, rel=1, abs=0)
    assert float(text.split(" ± ")[0]) > 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (0.815, 0.815, ("0.815", "0.815")),
        (0.1 + 0.2, 0.3, ("0.300", "0.300")),
        (0.815, 0.81504, ("0.81500", "0.81504")),
        (1e7, 1e7 + 0.56, ("10000000.000", "10000000.560")),
        (1e30, 1.00002e30, ("1.00000e+30", "1.00002e+30")),
        (0, 1e-9, ("0.00e+00", "1.00e-09")),
        (math.nan, 1, ("–", "1.000")),
    ],
)
def test_pair_has_enough_digits_to_show_its_difference(first, second, expected):
    assert format_pair(first, second, 3) == expected
