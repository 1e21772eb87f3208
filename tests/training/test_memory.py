from dataclasses import replace

import pytest

from raydialog.errors import InputError
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.training import memory
from raydialog.training.learner import Learner
from raydialog.training.task import Tasks
from tests.tiny_pretrained import pretrained_settings, save_tiny

SEVEN_BILLION = ModelSize(7_600_000_000, 0, 28, 3584, 1024, 152_000)
ON_80_GB = memory.Workload(SEVEN_BILLION, "cuda", 80e9, 2, 8, 1, 1, 8, 512, 128, True, 0)


def test_a_model_that_is_too_large_is_told_what_would_fit():
    assert not ON_80_GB.fits
    assert list(ON_80_GB.remedies()) == ["policy.lora=16", "actors.learners=8"]
    # A quarter of 16 bytes a weight, and 2 each to sample, for the KL and to test: 76 GB already.
    assert not replace(ON_80_GB, learners=4).fits
    assert not list(replace(ON_80_GB, capacity=8e9).remedies())


def test_a_trial_that_cannot_fit_is_refused_before_its_model_is_loaded(dialogues, tmp_path):
    settings = pretrained_settings(dialogues, save_tiny(tmp_path, "llama"))
    task = Tasks().of(settings)
    huge = replace(task.start.size, trained=10**13)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"needs about \d+\.\d GB, and this machine has \d"):
        Learner(settings, replace(task, start=replace(task.start, size=huge)), 1)
