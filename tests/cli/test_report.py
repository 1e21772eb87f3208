import json

from typer.testing import CliRunner

from benchmarks.report import simulate, write_simulated
from raydialog.cli.main import app
from raydialog.errors import InputError
from raydialog.storage import Location


def test_report_prints_the_answer_and_where_the_page_is(tmp_path):
    write_simulated(
        Location.of(tmp_path / "run"), *simulate({"loss.alpha": [0, 1], "seed": [0, 1]})
    )
    arguments = [str(tmp_path / "run"), "--by", "saturation", "--to", str(tmp_path / "page")]
    result = CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False)
    page = tmp_path / "page" / "index.html"
    assert "saturation epoch" in result.stdout and "saturation epoch" in page.read_text()
    assert result.stdout.endswith(f"Report: {page}\n")


def test_programs_get_the_verdict_as_json_and_nothing_else(tmp_path):
    grid = {"loss.alpha": [0, 1], "seed": range(5)}
    write_simulated(Location.of(tmp_path), *simulate(grid, lambda values: values["loss.alpha"]))
    verdict = json.loads(CliRunner().invoke(app, ["report", str(tmp_path), "--json"]).stdout)
    assert verdict["metric"] == "nll"
    assert verdict["best"] == verdict["winner"] == {"label": "α = 1", "values": {"loss.alpha": 1}}
    first = verdict["comparisons"][0]
    assert (first["metric"], first["verdict"], first["rival"]["label"]) == (
        "nll",
        "better",
        "α = 0",
    )
    assert first["low"] < -1 < first["high"] < -0.9
    assert not (tmp_path / "report").exists()


def test_an_empty_folder_is_refused_and_left_empty(tmp_path):
    error = CliRunner().invoke(app, ["report", str(tmp_path)]).exception
    assert isinstance(error, InputError) and "not the --out folder of a sweep" in str(error)
    assert not list(tmp_path.iterdir())
