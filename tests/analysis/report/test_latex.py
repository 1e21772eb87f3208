import re
import shutil
import subprocess

import pytest

from raydialog.analysis import tables
from raydialog.analysis.formats import Column, Table
from raydialog.analysis.report.latex import latex
from raydialog.analysis.report.provenance import build_provenance_table
from raydialog.analysis.statistics import Estimate
from raydialog.analysis.verdict import analyse
from raydialog.config.keys import validate
from raydialog.config.settings import Settings

ODD = r"runs/WWW_my%own\#1/{chats}~&^$[*<a|b>" + "M" * 50


def test_the_main_table_is_the_one_shown_with_true_minus_signs(simulated):
    out = simulated({"loss.alpha": [0, 0.1], "seed": range(5)}, lambda v: 5 * v["loss.alpha"])
    table = tables.settings_table(analyse([out]))
    text = latex(table)
    control, best = re.findall(r"^(?:0|\\textbf\{0\.1\}) & .*", text, re.MULTILINE)
    assert len(control.split(" & ")) == len(best.split(" & ")) == len(table.shown()[0]) == 8
    assert "$-$4." in control and not re.search(r"-\d", control + best)
    assert text.count(r"\toprule") == 1
    assert "| **0.1** |" in table.markdown() and "distinct1_low" in table.csv()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("size", [10, 11, 12])
def test_every_table_compiles_with_booktabs_and_fits_an_article(simulated, tmp_path, size):
    grid = {"loss.alpha": [0, 0.001], "policy.vectors": [None, ODD], "train.learning_rate": [3e-5]}
    made = []
    for keys in (["loss.alpha"], grid):
        out = simulated({key: grid[key] for key in keys} | {"seed": range(3)}, lambda values: 0)
        analysis = analyse([out])
        kinds = ("settings", "comparisons", "held_out", "trials", "time", "problems")
        made += [getattr(tables, f"{kind}_table")(analysis) for kind in kinds]
        made.append(build_provenance_table(analysis))
    columns = [Column(ODD, ODD), Column("text", "text"), *[Column("n", f"check/{ODD}", 3)] * 9]
    row = [ODD, ODD * 3, *[Estimate(-12345.6, 999.9, 3)] * 9]
    made.append(Table("odd", columns, [row, row], frozenset({0})))

    body = "".join(rf"\begin{{table}}\centering {latex(t)}\end{{table}}\clearpage" for t in made)
    assert find_overflows(body, size, tmp_path) == []


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_provenance_of_two_sweeps_fits_the_pages(sweep_of, tmp_path):
    settings = validate(Settings, {"data.path": ODD * 4}).model_dump(mode="json")
    fingerprints = {f"data of trial-{index}": f"{index:x}b" * 32 for index in range(12)}
    outs = [sweep_of({0: [2]}, name, settings=settings, fingerprints=fingerprints) for name in "ab"]
    assert find_overflows(latex(build_provenance_table(analyse(outs))), 12, tmp_path) == []


def test_long_table_is_split_into_pages_that_keep_every_row():
    table = Table("long", [Column("key", "key")], [[f"row{index}"] for index in range(100)])
    pages = [re.findall(r"row(\d+)", page) for page in latex(table).split(r"\toprule")[1:]]
    assert list(map(len, pages)) == [39, 39, 22]
    assert [int(index) for page in pages for index in page] == list(range(100))


def test_only_the_best_value_of_each_column_is_bold(sweep_of):
    out = sweep_of({0: [{"nll": 3, "bleu2": 9}], 1: [{"nll": 2, "bleu2": 5}]})
    table = tables.settings_table(analyse([out]))
    assert re.findall(r"\\textbf\{(.*?)\}", latex(table)) == ["9.00", "1", "2.000"]
    assert re.findall(r"\*\*(.*?)\*\*", table.markdown()) == ["9.00", "1", "2.000"]


def test_no_value_is_bold_in_a_column_with_several_scales(sweep_of):
    outs = [
        sweep_of({1: [{"nll": 2, "reward": n}]}, f"w{n}", settings={"reward": {"weight": n}})
        for n in (1, 2)
    ]
    assert r"\textbf{2.000}" not in latex(tables.settings_table(analyse(outs)))


def find_overflows(body, font_size, directory):
    """Compile `body` in an article, and return pdflatex's warnings about content that overflows."""
    start = rf"\documentclass[{font_size}pt]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    (directory / "paper.tex").write_text(rf"{start}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout[-1000:]
    return re.findall(r"Overfull \\[hv]box.*", process.stdout)
