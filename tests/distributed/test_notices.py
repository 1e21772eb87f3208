import os
import re
import traceback

import pytest
from ray import exceptions

from raydialog.distributed.notices import cause_of, exception_in

LOSS = "the loss of one of its actors or nodes"


def raised_in_a_learner(error):
    try:
        raise error
    except Exception:
        text = traceback.format_exc()
    return exceptions.RayTaskError("train", text, error)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (exceptions.ActorUnavailableError("RpcError: Connection refused", None), LOSS),
        (exceptions.ActorDiedError(), LOSS),
        (exceptions.ObjectLostError("ab", None, ""), LOSS),
        (
            exceptions.OutOfMemoryError("The node is running low on memory."),
            "its node ran out of memory",
        ),
        (OSError("the bucket is busy"), "OSError: the bucket is busy"),
    ],
)
def test_a_failure_is_told_in_a_line(error, cause):
    assert cause_of(str(raised_in_a_learner(error)).strip()) == cause


def test_only_an_exception_shows_that_a_learner_can_never_start():
    assert exception_in(str(exceptions.ActorDiedError())) is None
    died = exceptions.ActorDiedError(raised_in_a_learner(ImportError("no")))
    assert exception_in(f"ray.exceptions.ActorDiedError: {died}".strip()) == "ImportError: no"


@pytest.mark.parametrize(
    ("line", "is_hidden"),
    [
        ("Task SamplerActor.sample failed. There are 5 retries remaining, so the task", True),
        ("[2027-01-06 06:33:26,990 E 9 9] (gcs_server) scheduler.cc:273: Failed to remove", True),
        ("/ray/core/src/ray/raylet/raylet(+0xd2b1aa) [0x55d0c1f2b1aa] ray::operator<<()", True),
        ("[2027-01-06 06:33:26,990 E 9 9] (raylet) monitor.cc:116: /tmp is over 95% full", False),
        ("[2027-01-06 06:33:26,990 E 9 9] (raylet) 1 Workers killed due to memory pressure", False),
        ("my reward: task 3 failed on <object at 0x7f01>", False),
    ],
)
def test_rays_noise_is_hidden_but_not_its_warnings_or_what_users_print(line, is_hidden):
    assert bool(re.search(os.environ["RAY_DEDUP_LOGS_SKIP_REGEX"], line)) == is_hidden
