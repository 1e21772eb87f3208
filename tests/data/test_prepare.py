import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from raydialog.config.data import DataSettings
from raydialog.data import prepare as module
from raydialog.data.prepare import prepare
from raydialog.errors import InputError

ROWS = [{"turns": [f"ask {n}", "", "again", f"reply {n}"]} for n in range(20)]


@pytest.fixture
def settings(write_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_CACHE", str(tmp_path / "cache"))
    return DataSettings(path=str(write_rows([*ROWS, {"turns": ["alone"]}])))


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], module._build
    monkeypatch.setattr(module, "_build", lambda *args: calls.append(args) or build(*args))
    return calls


def test_concurrent_callers_tokenise_once_and_all_hear_what_was_skipped(settings, builds, caplog):
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(prepare, [settings] * 4))
    assert len(builds) == len({corpus.fingerprint for corpus in corpora}) == 1
    assert caplog.text.count("skipped empty turns: 20") == 4
    assert caplog.text.count("no reply to a context: 1") == 4


def test_a_change_that_keeps_size_and_time_is_noticed(settings, tmp_path):
    before, path = prepare(settings), tmp_path / "chats.jsonl"
    stat = path.stat()
    path.write_text(path.read_text().replace("reply", "REPLY"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = prepare(settings)
    assert after.train.references([0])[0].startswith("REPLY")
    assert after.fingerprint != before.fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(settings, tmp_path, monkeypatch):
    def build(*args, build=module._build):
        (tmp_path / "chats.jsonl").write_text(
            '{"turns": ["a", "b"]}\n{"turns": ["c", "d"]}\n{"turns": ["e", "f"]}'
        )
        return build(*args)

    monkeypatch.setattr(module, "_build", build)
    with pytest.raises(InputError, match="changed while"):
        prepare(settings)
    assert not list(tmp_path.rglob("*.arrow"))


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b.replace(b"reply", b"xxxxx")])
def test_a_damaged_entry_is_rebuilt(settings, builds, tmp_path, damage):
    before = prepare(settings)
    [entry] = tmp_path.rglob("*.arrow")
    entry.write_bytes(damage(entry.read_bytes()))
    assert prepare(settings).train.references([0]) == before.train.references([0])
    prepare(settings)
    assert len(builds) == 2


def test_the_fingerprint_follows_content_and_settings_but_not_the_path(settings, tmp_path):
    shutil.copy(settings.path, tmp_path / "moved.ndjson")
    same = prepare(DataSettings(path=str(tmp_path / "moved.ndjson")))
    assert same.fingerprint == prepare(settings).fingerprint
    assert same.fingerprint == prepare(settings, same.tokenizer).fingerprint
    changes = [{}, {"max_context": 5}, {"max_response": 5}, {"tokens": "bpe"}, {"vocabulary": 7}]
    assert len({prepare(settings.model_copy(update=c)).fingerprint for c in changes}) == 5


def test_the_vocabulary_is_the_training_split_s_but_counts_cover_all(settings):
    corpus = prepare(settings)
    held_out = corpus.test.references([0])[0].split()[1]
    assert held_out not in corpus.tokenizer.tokens()
    assert corpus.word_counts()[held_out] == 2
    assert corpus.word_counts()["reply"] == 20


def test_a_given_tokenizer_is_used(settings):
    prepare(settings)
    given = prepare(DataSettings()).tokenizer
    corpus = prepare(settings, given)
    assert corpus.tokenizer is given
    expected = given.encode_responses(corpus.train.references([0]), 99)
    assert list(corpus.train.batch([0]).references) == list(expected)


def test_an_unusable_cache_is_one_line(settings, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_CACHE", settings.path)
    with pytest.raises(InputError, match="set RAYDIALOG_CACHE"):
        prepare(settings)


@pytest.mark.parametrize("path", ["data/chat.jsonl", "owner/name", "frmaes", ""])
def test_a_misspelt_path_is_never_sent_to_the_hub(path):
    with pytest.raises(InputError, match="no such file or folder"):
        prepare(DataSettings(path=path))


def test_demo_is_synthetic_and_its_replies_depend_on_the_context(pairs_in):
    corpus = prepare(DataSettings())
    assert corpus.synthetic and 2_800 < len(corpus.train) < 3_200
    assert 200 < corpus.tokenizer.size < 500
    contexts = [" ".join(pair[:-1]) for pair in pairs_in("demo")["train"] if "Pine" in pair[-1]]
    assert contexts and all("Oslo" in context for context in contexts)
