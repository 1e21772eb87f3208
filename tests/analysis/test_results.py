import pytest

from raydialog.analysis.results import (
    Manifest,
    TrialRecord,
    load_results,
    read_manifest,
    write_sweep,
)
from raydialog.errors import InputError
from raydialog.storage import Location

MANIFEST = Manifest(name="n", corpus="c", trials=[TrialRecord(name="t", values={"k": True})])


def test_rows_with_different_keys_and_kinds_come_back(tmp_path):
    rows = [
        {"trial": "t", "step": 0, "loss.alpha": 0, "threads": "auto"},
        {"trial": "t", "step": 0, "loss.alpha": 0.1, "threads": 4, "kl": 0.5},
    ]
    write_sweep(Location.of(tmp_path), MANIFEST, rows)
    results = load_results(tmp_path)
    assert results["loss.alpha"].tolist() == [0, 0.1]
    assert results["threads"].tolist() == ["auto", "4"]
    assert results["kl"].isna().tolist() == [True, False]
    assert read_manifest(Location.of(tmp_path)) == MANIFEST


def test_a_sweep_without_rows_yet_loads_as_an_empty_table(tmp_path):
    write_sweep(Location.of(tmp_path), MANIFEST, [])
    assert load_results(tmp_path)["trial"].empty


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.json", None, "sweep.json is missing; the sweep's own command rebuilds it"),
        ("sweep.json", b"{", "can't be read"),
        ("sweep.json", b"[1]", "not written by raydialog"),
        ("sweep.json", b'{"format": 4}', "upgrade raydialog"),
        ("sweep.json", b'{"format": 1, "name": "n"}', "damaged: corpus"),
        ("results.parquet", None, "is missing"),
        ("results.parquet", b"PAR1", "damaged or unreadable; the sweep's own command rebuilds it"),
    ],
)
def test_a_folder_that_is_not_a_sweep_gives_one_line(tmp_path, name, content, message):
    write_sweep(Location.of(tmp_path), MANIFEST, [])
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        load_results(tmp_path)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["..", "a/b", ""])
def test_a_trial_s_name_stays_inside_the_sweep(name):
    with pytest.raises(ValueError, match="pattern"):
        TrialRecord(name=name)
