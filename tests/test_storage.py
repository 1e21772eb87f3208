import pickle

import pytest

from raydialog.errors import InputError
from raydialog.storage import Location, replacing


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (file := tmp_path / "kept").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(file) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("kept", "old")]


def test_a_location_keeps_its_meaning_in_another_process_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sent = pickle.dumps(Location.of("what? a #name"))
    monkeypatch.chdir("/")
    file = pickle.loads(sent) / "deep" / "rows.gz"
    file.write(b"not compressed")
    assert str(file) == f"{tmp_path}/what? a #name/deep/rows.gz"
    assert (
        file.read() == (tmp_path / "what? a #name/deep/rows.gz").read_bytes() == b"not compressed"
    )


def test_what_is_not_there_has_no_names_and_can_be_deleted(tmp_path):
    folder = Location.of(tmp_path / "folder")
    assert folder.names() == []
    folder.delete()
    for name in "ba":
        (folder / name).write(b"")
    assert folder.names() == ["a", "b"]
    folder.delete()
    assert not folder.exists()


@pytest.mark.parametrize("uri", ["s3://key:hunter2@bucket/out", "nothing://bucket/out"])
def test_a_uri_that_cannot_be_used_is_refused_without_its_secret(uri):
    with pytest.raises(InputError) as refusal:
        Location.of(uri)
    assert "hunter2" not in str(refusal.value)
