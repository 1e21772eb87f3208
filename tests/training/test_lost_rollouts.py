"""With `train.lag`, a checkpoint holds rollouts whose weights are gone."""

from concurrent.futures import Future

import pytest

from raydialog.training.task import Tasks
from raydialog.training.trainer import Totals
from tests.tiny import open_trainer, tiny_settings


def test_no_checkpoint_is_made_without_rollouts_that_were_lost_with_a_node(dialogues, monkeypatch):
    settings = tiny_settings(dialogues, train__lag=1)
    trainer, workers = open_trainer(settings, Tasks().of(settings))
    done = trainer.step(Totals()).totals
    (lost := Future()).set_exception(ConnectionError("the sampler's node has gone"))
    monkeypatch.setattr(workers, "submit", lambda *_: lost)
    trainer.step(done)
    with pytest.raises(ConnectionError):
        trainer.state_dict()
