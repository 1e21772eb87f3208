import pytest
from typer.testing import CliRunner

from raydialog.cli.main import app
from raydialog.data.corpora import catalogue
from raydialog.errors import InputError


@pytest.fixture(autouse=True)
def no_network(tmp_path, monkeypatch):
    def retrieve(remote, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    monkeypatch.setattr(catalogue, "_retrieve", retrieve)
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))


def run(*arguments):
    return CliRunner().invoke(app, ["fetch", *arguments], catch_exceptions=False).stdout


def test_frames_shows_its_terms_and_waits_for_consent(tmp_path, caplog):
    with pytest.raises(InputError, match="--accept-licence"):
        run("frames")
    assert "non-commercial" in caplog.text
    assert not list(tmp_path.iterdir())
    assert run("frames", "--accept-licence") == f"{tmp_path / 'frames'}\n"
    assert (tmp_path / "frames/frames.zip").exists()


def test_release_2_2_has_all_its_files(tmp_path):
    run("multiwoz-2.2")
    counts = {split.name: len(list(split.iterdir())) for split in tmp_path.glob("multiwoz-2.2/*")}
    assert counts == {"train": 17, "dev": 2, "test": 2}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match="choose from multiwoz, frames"):
        run("frmaes")
