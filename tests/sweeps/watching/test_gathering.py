"""The sweep's table of steps and its sample of rollouts."""

import json
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from raydialog.storage import Location, write_parquet
from raydialog.sweeps.watching import gathering
from raydialog.sweeps.watching.gathering import gather_steps
from raydialog.training.step_log import as_table
from tests.tiny import train_here

METRICS = st.dictionaries(st.sampled_from(["reward", "reward/a", "kl", "loss"]), st.floats(-9, 9))
FILES = st.lists(st.lists(METRICS, min_size=1, max_size=4), max_size=4)


def write_steps(trial, files):
    """Number the rows of each file, write them as a trial would, and return them all."""
    written = []
    for rows in files:
        rows = [{"step": step, **row} for step, row in enumerate(rows, len(written) + 1)]
        write_parquet(trial / "steps" / f"after-{len(written):09}.parquet", as_table(rows))
        written += rows
    return written


def rows_in(folder):
    rows = pq.read_table(f"{folder}/steps.parquet").to_pylist()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@given(st.dictionaries(st.sampled_from("abc"), FILES), st.integers(1, 9))
def test_any_files_are_joined_in_order_whatever_the_size_of_a_piece(trials, piece):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "PIECE_ROWS", piece)
        out = Location.of(folder)
        expected = [
            {"trial": name, **row}
            for name in trials
            for row in write_steps(out / name, trials[name])
        ]
        extremes = gather_steps(out, list(trials))
        assert rows_in(folder) == expected
    for name in trials:
        rewards = [row["reward"] for row in expected if row["trial"] == name and "reward" in row]
        found = [row["reward"] for row in extremes.get(name, [])]
        assert sorted(found)[:1] == sorted(rewards)[:1]
        assert sorted(found)[-1:] == sorted(rewards)[-1:]


def test_a_damaged_file_is_named_and_the_rest_are_kept(tmp_path, caplog):
    write_steps(Location.of(tmp_path / "a"), [[{"loss": 1}], [{"loss": 2}]])
    (file := tmp_path / "a/steps/after-000000000.parquet").write_text("damaged")
    gather_steps(Location.of(tmp_path), ["a"])
    assert rows_in(tmp_path) == [{"trial": "a", "step": 2, "loss": 2}]
    assert f"{file} is damaged" in caplog.text


def test_any_text_survives_in_a_folder_that_is_not_local(tmp_path):
    (tmp_path / "out/a/steps").mkdir(parents=True)
    out = Location(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "out", "far://out")
    sample = {"messages": [{"role": "user", "content": "é\n\udc80\\"}], "reward": None, "parts": {}}
    write_steps(out / "a", [[{"loss": 1}, {"loss": 2, "rollouts": json.dumps([sample] * 2)}]])
    gather_steps(out, ["a"])
    lines = (tmp_path / "out/rollouts.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"trial": "a", "step": 2, **sample}] * 2
    assert len(rows_in(tmp_path / "out")) == 2


def test_an_extended_run_has_each_step_once_under_the_usual_names(dialogues, tmp_path):
    loss = {"loss__estimator": "grpo", "loss__group": 2, "loss__kl": 0.1, "loss__clip": 0.2}
    for steps in (3, 9):
        train_here(dialogues, tmp_path / "out", train__max_steps=steps, **loss)
    table = pq.read_table(tmp_path / "out/steps.parquet")
    assert table["step"].to_pylist() == list(range(1, 10))
    assert " ".join(table.column_names) == (
        "trial step reward reward_std frac_reward_zero_std kl entropy clip_ratio length loss "
        "mle_loss policy_loss truncated grad_norm learning_rate seconds"
    )
    assert table.drop_null() == table and table["reward"].type == pa.float64()
    assert len((tmp_path / "out/rollouts.jsonl").read_text().splitlines()) == 9 * 2


def test_a_diverged_trial_keeps_the_steps_that_led_there(dialogues, tmp_path):
    with pytest.raises(Exception, match=r"diverged at step (\d+)") as raised:
        train_here(dialogues, tmp_path / "out", train__learning_rate=1e30)
    assert f"step {rows_in(tmp_path / 'out')[-1]['step']}:" in str(raised.value)
