import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.errors import InputError

LIMIT = "RAYDIALOG_CORPUS_CACHE_GB"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "corpora"


@pytest.fixture
def corpora(write_rows):
    """The settings of four corpora of equal size."""
    rows = {k: [{"turns": [f"ask {k} {n}", f"reply {k} {n}"]} for n in range(20)] for k in "abcd"}
    return [DataSettings(path=str(write_rows(rows[k], f"{k}.jsonl"))) for k in rows]


def add_entry(settings, directory, modified_time):
    previous = set(directory.glob("*.arrow"))
    prepare(settings)
    [path] = set(directory.glob("*.arrow")) - previous
    os.utime(path, (modified_time, modified_time))
    return path


def test_the_least_recently_used_entry_is_evicted(corpora, directory, monkeypatch):
    paths = [add_entry(corpora[index], directory, index) for index in range(3)]
    monkeypatch.setenv(LIMIT, str(3.5 * paths[0].stat().st_size / 1e9))
    prepare(corpora[0])
    newest = add_entry(corpora[3], directory, 3)
    expected = {paths[0].stem, paths[2].stem, newest.stem}
    for pattern in ("*.arrow", "*.sha256"):
        assert {path.stem for path in directory.glob(pattern)} == expected


def test_locked_entries_and_the_current_entry_are_not_evicted(corpora, directory, monkeypatch):
    locked, _ = (add_entry(corpora[index], directory, index) for index in range(2))
    monkeypatch.setenv(LIMIT, "0")
    with FileLock(locked.with_suffix(".lock")):
        current = add_entry(corpora[2], directory, 2)
    assert set(directory.glob("*.arrow")) == {locked, current}


def test_concurrent_readers_survive_eviction(corpora, directory, monkeypatch):
    expected = [prepare(settings).fingerprint for settings in corpora]
    monkeypatch.setenv(LIMIT, "0")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare, corpora * 5))
    assert [corpus.fingerprint for corpus in results] == expected * 5


@pytest.mark.parametrize("value", ["10GB", "-1", "nan"])
def test_an_invalid_limit_is_refused(corpora, directory, monkeypatch, value):
    monkeypatch.setenv(LIMIT, value)
    with pytest.raises(InputError, match=f"{LIMIT} must be a non-negative number"):
        prepare(corpora[0])
