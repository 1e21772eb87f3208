import json
import zipfile

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.errors import InputError

FRAMES = json.dumps(
    [
        {
            "user_id": user,
            "turns": [
                {"author": "user", "text": "hi", "labels": {"acts": []}},
                {"author": "wizard", "text": reply, "db": {}},
            ],
        }
        for user, reply in [("U21RP4FCY", "c"), ("U1", "a"), ("U260BGVS6", "b")]
    ]
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
    (tmp_path / "frames").mkdir()
    return tmp_path / "frames"


@pytest.fixture(params=["frames.json", "Frames-dataset.zip"])
def file(folder, request):
    path = folder / request.param
    if path.suffix == ".json":
        path.write_text(FRAMES)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("Frames-dataset/frames.json", FRAMES)
    return path


def test_splits_go_by_user(file, pairs_in):
    expected = {"train": [("hi", "a")], "valid": [("hi", "b")], "test": [("hi", "c")]}
    assert pairs_in("frames") == pairs_in(file) == expected


def test_a_truncated_file_is_named(file, pairs_in):
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{file.name}: truncated or damaged"):
        pairs_in("frames")


def test_missing_frames_is_explained_and_not_fetched(folder, pairs_in):
    with pytest.raises(InputError, match=r"microsoft\.com.*fetch frames --accept-licence") as error:
        pairs_in("frames")
    assert str(folder) in str(error.value)


def test_real_frames_has_the_paper_s_sizes(real_data):
    corpus = prepare(DataSettings(path="frames"))
    assert (len(corpus.train), len(corpus.valid), len(corpus.test)) == (8_362, 627, 590)
    assert 6_500 < corpus.tokenizer.size < 7_500
    assert not corpus.synthetic
