import pytest
import torch

from raydialog.config.keys import validate
from raydialog.config.settings import Settings
from raydialog.distributed import resources
from raydialog.distributed.resources import Capacity, Node, bundles
from raydialog.errors import InputError

CPU, TWO_CPUS = {"CPU": 1}, {"CPU": 2}


@pytest.mark.parametrize(
    ("given", "nodes", "wanted"),
    [
        ({}, [Node(8)], [TWO_CPUS]),
        ({}, [Node(0), Node(1)], [CPU]),
        ({"actors.samplers": 2}, [Node(2)], [CPU, CPU]),
        ({"actors.samplers": 2, "actors.scorers": 2}, [Node(2)] * 2, [TWO_CPUS, CPU, CPU]),
        ({"actors.samplers": 9, "actors.extra_cpus": 0}, [Node(2)], [TWO_CPUS]),
        ({"train.device": "cpu"}, [Node(8, 1)], [TWO_CPUS]),
    ],
)
def test_what_a_trial_reserves(given, nodes, wanted):
    assert bundles(validate(Settings, given), Capacity(nodes)) == wanted


@pytest.mark.parametrize(
    ("given", "nodes", "trials", "share"),
    [
        ({}, [Node(8, 1)], 30, 0.25),
        ({}, [Node(64, 1)], 4, 0.25),
        ({}, [Node(64, 1)], 30, None),  # The CPUs run all 30 at once.
        ({}, [Node(4, 1), Node(16)], 30, None),
        ({"train.device": "cuda"}, [Node(64, 1)], 30, 0.25),
        ({"policy.model": "any"}, [Node(64, 1)], 30, 1),
        ({"reward.kind": "reward_model", "reward.model": "any"}, [Node(64, 1)], 30, 1),
        ({"actors.learners": 2}, [Node(8, 2)], 1, 1),
    ],
)
def test_small_models_share_a_gpu_unless_that_would_slow_the_sweep(
    monkeypatch, given, nodes, trials, share
):
    monkeypatch.setattr(resources, "torch_has_cuda", lambda: True)
    assert bundles(validate(Settings, given), Capacity(nodes), trials)[0].get("GPU") == share


def test_a_gpu_is_reserved_only_if_torch_can_use_it():
    is_reserved = "GPU" in bundles(Settings(), Capacity([Node(8, 1)]))[0]
    assert is_reserved == torch.backends.cuda.is_built()


def test_gpu_workers_are_started_only_when_asked_for():
    generous = Capacity([Node(0)], can_add=lambda _: True)
    assert bundles(Settings(), generous) == [TWO_CPUS]
    assert bundles(validate(Settings, {"train.device": "cuda"}), generous)[0]["GPU"] == 0.25


@pytest.mark.parametrize("given", [{"actors.cpus": 3}, {"train.device": "cuda"}])
def test_what_no_one_node_has_is_refused(given):
    with pytest.raises(InputError, match="can never fit"):
        bundles(validate(Settings, given), Capacity([Node(2), Node(2)]))


@pytest.mark.parametrize(
    ("capacity", "trial_count", "cpu_count"),
    [
        (Capacity([Node(16)]), 1, 16),
        (Capacity([Node(16)]), 3, 5),
        (Capacity([Node(16)]), 30, 2),
        (Capacity([Node(16), Node(8)]), 3, 8),
        (Capacity([Node(16)], reserved_cpus=4), 2, 6),
        (Capacity([Node(2)], reserved_cpus=2), 1, 2),
    ],
)
def test_pretrained_trials_divide_the_cores(capacity, trial_count, cpu_count):
    settings = validate(Settings, {"policy.model": "any"})
    assert bundles(settings, capacity, trial_count) == [{"CPU": cpu_count}]


@pytest.mark.parametrize(("can_add", "gpu_count"), [(True, 1), (False, None), (None, None)])
def test_auto_asks_the_autoscaler_for_a_large_models_gpu(monkeypatch, can_add, gpu_count):
    monkeypatch.setattr(resources, "torch_has_cuda", lambda: True)
    capacity = Capacity([Node(4)], can_add=lambda _: can_add)
    assert bundles(validate(Settings, {"policy.model": "any"}), capacity)[0].get("GPU") == gpu_count
