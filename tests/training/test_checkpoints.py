import numpy as np
import pytest
import torch

from raydialog.storage import Location
from raydialog.training import checkpoints
from raydialog.training.checkpoints import Checkpoint, load_checkpoint, save_checkpoint, spans
from raydialog.training.optimiser import Vector
from tests.tiny import open_trial, run_trial, tiny_settings, untimed


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(checkpoints, "LEAST_SHARD", 1000)


def save(folder, step):
    arrays = {"large": Vector.whole(torch.arange(2500.0) + step), "small": np.ones(2)}
    save_checkpoint(Location.of(folder), Checkpoint(step, arrays, {}))


def test_a_large_vector_is_saved_in_shards_and_only_two_checkpoints_stay(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path, step)
    assert sorted(file.name[13] for file in tmp_path.iterdir()) == [*"2222", *"3333"]
    large = load_checkpoint(Location.of(tmp_path)).arrays["large"]
    assert np.concatenate([large[span] for span in spans(2500)]).tolist() == [*range(3, 2503)]


@pytest.mark.parametrize("damage", ["missing", "cut", "unlisted"])
def test_a_checkpoint_that_lacks_a_shard_gives_way_to_the_one_before(tmp_path, damage):
    for step in (1, 2):
        save(tmp_path, step)
    shard, listing = max(tmp_path.glob("*-shard-*")), max(tmp_path.glob("step-?????????-crc-*"))
    if damage == "cut":
        shard.write_bytes(shard.read_bytes()[:-1])
    else:
        (shard if damage == "missing" else listing).unlink()
    assert load_checkpoint(Location.of(tmp_path)).step == 1


def test_a_learner_s_share_reads_as_zeros_where_others_hold_the_vector():
    share = Vector(8, [1, 5], [torch.zeros(2), torch.zeros(2)])
    share[2:8] = np.arange(2, 8, dtype=np.float32)
    assert share[0:8].tolist() == [0, 0, 2, 0, 0, 5, 6, 0]


def test_a_trial_resumes_exactly_from_shards(dialogues, tmp_path):
    settings = tiny_settings(dialogues, loss__estimator="advantage_actor_critic", loss__kl=0.1)
    broken = open_trial(settings, tmp_path / "broken")
    broken.advance()
    broken.close()
    assert len(list(tmp_path.glob("broken/checkpoints/*-shard-*"))) > 8
    resumed, whole = (run_trial(settings, tmp_path / name).rows for name in ("broken", "whole"))
    assert untimed(resumed) == untimed(whole)
