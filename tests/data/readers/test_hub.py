import datasets
import huggingface_hub
import pytest

from raydialog.errors import InputError


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """`datasets` reads a folder named like a repository as it would the repository."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)


def chat(reply):
    return {
        "messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]
    }


def test_a_data_set_keeps_its_splits_and_an_update_is_noticed(write_rows, pairs_in):
    for split in ("train", "validation", "test"):
        write_rows([chat(split)], f"owner/chats/data/{split}.jsonl")
    assert pairs_in("hf:owner/chats") == {
        "train": [("hi", "train")],
        "valid": [("hi", "validation")],
        "test": [("hi", "test")],
    }
    write_rows([chat("new")], "owner/chats/data/test.jsonl")
    assert pairs_in("hf:owner/chats")["test"] == [("hi", "new")]


def test_a_failure_is_one_line(write_rows, pairs_in):
    write_rows([chat("a")], "owner/chats/train.jsonl")
    with pytest.raises(InputError, match=r"^hf:owner/chats:other: couldn't load [^\n]*$"):
        pairs_in("hf:owner/chats:other")
