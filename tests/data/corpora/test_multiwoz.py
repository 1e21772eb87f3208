import json
import logging
import shutil

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.errors import InputError

EXPECTED = {"train": [("hi", "a")], "valid": [("hi", "b")], "test": [("hi", "c")]}


def listed(inner, extension):
    log = {f"{r}.json": {"goal": {}, "log": [{"text": "hi"}, {"text": r}]} for r in "cab"}
    return {
        f"{inner}/data.json": json.dumps(log),
        f"{inner}/valListFile{extension}": "b.json\r\n",
        f"{inner}/testListFile{extension}": "c.json\n",
        f"__MACOSX/{inner}/._data.json": "junk",
    }


def sharded():
    def shard(reply):
        turns = [
            {"speaker": "USER", "utterance": "hi"},
            {"speaker": "ASSISTANT", "utterance": reply},
        ]
        return json.dumps([{"dialogue_id": reply, "turns": turns}])

    names = {"train": "a", "dev": "b", "test": "c"}
    return {f"{split}/dialogues_001.json": shard(reply) for split, reply in names.items()}


RELEASES = {
    "multiwoz-2.0": listed("MULTIWOZ2 2", ".json"),
    "multiwoz-2.1": listed("MultiWOZ_2.1", ".txt"),
    "multiwoz-2.2": sharded() | {"schema.json": "[]"},
}


def unpack(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("name", RELEASES)
def test_each_release_as_a_folder_a_zip_and_by_name(tmp_path, monkeypatch, pairs_in, name):
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
    folder = unpack(RELEASES[name], tmp_path / "unpacked")
    archive = shutil.make_archive(tmp_path / name / "release", "zip", folder)
    assert pairs_in(folder) == pairs_in(archive) == EXPECTED
    assert pairs_in(name) == pairs_in("multiwoz") == EXPECTED


def test_the_plain_name_says_which_copy_it_uses(tmp_path, monkeypatch, write_rows, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
    for split in EXPECTED:
        write_rows([{"turns": ["hi", split]}], f"multiwoz-text/{split}.jsonl")
    assert prepare(DataSettings(path="multiwoz")).name == "multiwoz-text"
    assert f"using {tmp_path / 'multiwoz-text'}" in caplog.text


def test_a_missing_list_is_an_error(tmp_path, pairs_in):
    folder = unpack(RELEASES["multiwoz-2.1"], tmp_path) / "MultiWOZ_2.1"
    assert pairs_in(folder / "data.json") == EXPECTED
    (folder / "testListFile.txt").unlink()
    with pytest.raises(InputError, match="needs both"):
        pairs_in(folder)


def pairs_of(dialogues):
    return [tuple(turns[:end]) for turns in dialogues for end in range(2, len(turns) + 1, 2)]


def test_real_release_2_1(real_data, pairs_in):
    folder = real_data / "formats/multiwoz-2.1"
    rows = json.loads((folder / "data.json").read_text(encoding="utf-8"))
    logs = {key: [turn["text"].strip() for turn in row["log"]] for key, row in rows.items()}
    valid, test = logs.pop("PMUL1635.json"), logs.pop("SNG0073.json")
    expected = {"train": logs.values(), "valid": [valid], "test": [test]}
    assert pairs_in(folder) == {name: pairs_of(found) for name, found in expected.items()}


def test_real_release_2_2(real_data, pairs_in):
    folder = real_data / "formats/multiwoz-2.2"
    rows = json.loads((folder / "train/dialogues_001.json").read_text(encoding="utf-8"))
    expected = pairs_of([[turn["utterance"].strip() for turn in row["turns"]] for row in rows])
    assert sorted(p for pairs in pairs_in(folder).values() for p in pairs) == sorted(expected)


def test_real_text_has_the_official_sizes(real_data):
    corpus = prepare(DataSettings(path=str(real_data / "multiwoz-text")))
    assert (len(corpus.train), len(corpus.valid), len(corpus.test)) == (56_776, 7_374, 7_372)
