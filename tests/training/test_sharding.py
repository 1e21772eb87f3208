import os
import subprocess
import sys

import pytest

from tests.tiny_pretrained import save_tiny

LEARNER = """
import sys
from torch import distributed
from raydialog.training.learner import Learner
from raydialog.training.microbatches import DataParallelRank
from raydialog.training.task import Tasks
from tests.tiny_pretrained import pretrained_settings

dialogues, model, store, rank = *sys.argv[1:4], int(sys.argv[4])
distributed.init_process_group("gloo", store=distributed.FileStore(store), rank=rank, world_size=2)
settings = pretrained_settings(dialogues, model, actors__learners=2)
learner = Learner(settings, Tasks().of(settings), 1, DataParallelRank(rank, 2))
for vector in learner.vectors.values():
    print(sum(part.untyped_storage().nbytes() for part in vector.parts) / 4 / len(vector))
distributed.barrier()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_each_of_two_learners_holds_half_of_the_weights_and_moments(dialogues, tmp_path):
    command = [
        sys.executable,
        "-c",
        LEARNER,
        dialogues,
        save_tiny(tmp_path, "llama"),
        tmp_path / "store",
    ]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    for learner in [subprocess.Popen([*command, rank], **options) for rank in "01"]:
        shares = learner.communicate()[0].splitlines()[-3:]
        assert list(map(float, shares)) == pytest.approx([0.5] * 3, abs=0.01)
