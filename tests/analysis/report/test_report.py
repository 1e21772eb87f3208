import csv
from pathlib import Path

import pytest
from pyarrow import fs

from raydialog.errors import InputError
from raydialog.storage import Location
from tests.analysis.conftest import report_on


def page(folder):
    return (folder / "index.html").read().decode()


def test_figures_and_tables_lie_beside_the_page(sweep_of):
    out = sweep_of({0: [3, 3.2], 1: [2, 2.2]})
    folder = Path(report_on([out]).path)
    assert folder == Path(out.path) / "report"
    assert (folder / "figures/epoch-nll.png").read_bytes().startswith(b"\x89PNG")
    assert ">α = 1<" in (folder / "figures/epoch-nll.svg").read_text()
    with (folder / "tables/settings.csv").open(encoding="utf-8-sig") as file:
        means = {row["loss.alpha"]: float(row["nll"]) for row in csv.DictReader(file)}
    assert means == pytest.approx({"0": 3.1, "1": 2.1})
    assert "2.100" in (folder / "tables/settings.tex").read_text()


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ({}, "No trial has a usable result"),
        ({0: [{"status": "waiting"}]}, "Provisional"),
        ({0: [{"nll": float("inf")}], 1: [{"nll": float("nan")}]}, "No trial has a usable result"),
        ({0: [2, {"nll": [4, 3], "status": "running"}], 1: [{"status": "waiting"}]}, "Provisional"),
    ],
)
def test_a_sweep_can_be_reported_at_any_stage(sweep_of, trials, expected):
    assert expected in page(report_on([sweep_of(trials)]))


def test_a_store_that_is_not_the_local_disk_can_be_read(sweep_of, tmp_path):
    sweep_of({0: [2]}, "run")
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    report = report_on([Location(store, "run", "s3://bucket/run")], tmp_path / "here")
    assert "s3://bucket/run/a0-s0/model" in page(report)


def test_a_comparison_leaves_each_sweep_s_own_report_alone(sweep_of):
    first, second = sweep_of({0: [3, 3.2]}, "plain"), sweep_of({1: [2, 2.21]}, "tuned")
    folder = report_on([first, second])
    assert folder == first / "comparison"
    assert "α = 1 in tuned beats its control" in page(folder)


def test_a_new_report_drops_its_stale_figures_and_nothing_else(sweep_of):
    folder = report_on([sweep_of({0: [3], 1: [2]})])
    (folder / "figures/epoch-mine.png").write(b"")
    report_on([sweep_of({0: [{"nll": [3, 2]}]})])
    assert (folder / "figures").names() == ["epoch-mine.png", "epoch-nll.png", "epoch-nll.svg"]


def test_a_deleted_page_is_written_again(sweep_of):
    out = sweep_of({0: [3]})
    (report_on([out]) / "index.html").delete()
    assert "raydialog report" in page(report_on([out]))


def test_someone_else_s_page_is_not_overwritten(sweep_of, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(InputError, match="is not from a report"):
        report_on([sweep_of({0: [3]})], tmp_path)
    with pytest.raises(InputError, match="can't"):
        report_on([sweep_of({0: [3]})], tmp_path / "index.html" / "below")
    assert (tmp_path / "index.html").read_text() == "mine"


def test_damaged_responses_cost_only_their_column(sweep_of, caplog):
    out = sweep_of({0: [3], 1: [2]})
    (out / "a0-s0" / "responses.jsonl").write(b'{"context": "Hi", "refer')
    (out / "a1-s0" / "responses.jsonl").write(
        b'{"context": "Hi", "reference": "Yo", "response": "Ahoy"}'
    )
    assert "Ahoy" in page(report_on([out]))
    assert "a0-s0" in caplog.text
