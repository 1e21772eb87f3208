"""Work that is done in another process, and a driver that it spares from torch."""

import json
import logging
import os
import pickle
import subprocess
import sys
from contextlib import closing

import pytest

from raydialog import InputError
from raydialog.other_process import OtherProcess
from raydialog.training.task import Tasks
from tests.tiny_pretrained import pretrained_settings, save_tiny

PREPARE = """
import pickle, sys
from raydialog.other_process import OtherProcess
from raydialog.training.task import Tasks
task = Tasks(other=OtherProcess()).of(pickle.loads(bytes.fromhex(sys.argv[1])))
print(task.fingerprints, task.start.size, task.corpus.train.cut_prompts.tolist())
print("torch" in sys.modules)
"""


@pytest.fixture
def other():
    with closing(OtherProcess()) as other:
        yield other


def test_results_logs_and_errors_come_back(other, caplog):
    assert other.call(print, "noise") is None and other.call(os.getpid) != os.getpid()
    with caplog.at_level(logging.WARNING, "raydialog"):
        other.call(logging.getLogger("raydialog.data").info, "unwanted")
        other.call(logging.getLogger("raydialog.data").warning, "%d rows", 3)
    assert caplog.messages == ["3 rows"]
    with pytest.raises(json.JSONDecodeError):
        other.call(json.loads, "{")
    assert other.call(divmod, 7, 2) == (3, 1)


def test_its_death_is_one_line(other):
    with pytest.raises(InputError, match="ended with status 3"):
        other.call(os._exit, 3)


def test_a_driver_gets_the_same_task_without_torch(dialogues, tmp_path):
    given = {"reward__kind": "length", "data__max_context": 24}
    settings = pretrained_settings(dialogues, save_tiny(tmp_path, "llama"), **given)
    command = [sys.executable, "-c", PREPARE, pickle.dumps(settings).hex()]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    task = Tasks().of(settings)
    cut = task.corpus.train.cut_prompts.tolist()
    assert any(cut) and said == f"{task.fingerprints} {task.start.size} {cut}\nFalse\n"
