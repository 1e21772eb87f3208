import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYDIALOG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def thread_settings():
    """A sampler configures the thread that it runs on, which in some tests is the main one."""
    import torch

    from raydialog.policies import kernels

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)
    kernels.enable(True)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real corpora, vectors and ratings."""
    if "RAYDIALOG_DATA" not in os.environ:
        pytest.skip("RAYDIALOG_DATA is not set")
    return Path(os.environ["RAYDIALOG_DATA"]).resolve()


@pytest.fixture(scope="session")
def dialogues(tmp_path_factory):
    """A file of sixty invented dialogues in twelve words."""
    from tests.tiny import write_dialogues

    return write_dialogues(tmp_path_factory.mktemp("tiny") / "dialogues.jsonl")
