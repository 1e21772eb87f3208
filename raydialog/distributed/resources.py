"""What a trial reserves on a cluster, and whether that can ever fit."""

import logging
import runpy
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import ray

from raydialog.config.rewards import parts_of
from raydialog.config.settings import ActorSettings, Settings
from raydialog.errors import InputError

log = logging.getLogger(__name__)

Bundle = dict[str, float]
TRIALS_ON_A_GPU = 4
"""How many trials of a small model share one. Each leaves it idle for much of a step."""


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0


@dataclass(frozen=True)
class Capacity:
    """The nodes that a cluster has, and whether it could get others."""

    nodes: Sequence[Node]
    """The nodes that are up now."""
    can_add: Callable[[list[Bundle]], bool | None] = lambda _: False
    """Whether the autoscaler could add nodes for the bundles. None if it doesn't answer."""
    reserved_cpus: float = 0
    """The CPUs that other work holds now."""


def this_cluster() -> Capacity:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [Node(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in alive]
    reserved_cpus = sum(node.cpus for node in nodes) - ray.available_resources().get("CPU", 0)
    return Capacity(nodes, _ask_autoscaler, reserved_cpus)


def bundles(settings: Settings, capacity: Capacity, trials: int = 1) -> list[Bundle]:
    """The bundles of the placement group of one of so many trials. They also decide its device.

    The first is the learner's, which its first sampler and scorer share. Each further sampler,
    scorer and learner has its own, unless `actors.extra_cpus` is 0.
    """
    actors, nodes = settings.used_actors, capacity.nodes
    if _prefers_gpu_node(settings, nodes):
        for layout in _list_layouts(actors, gpu_share=1.0):
            if capacity.can_add(layout):
                return layout
    gpu_share = _share_of_gpu(settings, nodes, trials)
    for layout in _list_layouts(actors, gpu_share):
        if _fits(layout, nodes):
            uses_all_cores = _has_large_model(settings) and not (actors.cpus or gpu_share)
            return _distribute_cpus(layout, capacity, trials) if uses_all_cores else layout
        if (can_add := capacity.can_add(layout)) is None:
            log.warning(
                "No node has room for %s, and the autoscaler doesn't say if one will", layout
            )
        if can_add is not False:
            return layout
    asked = {name: sum(bundle.get(name, 0) for bundle in layout) for name in layout[0]}
    need = " and ".join(f"{amount:g} {name}" for name, amount in asked.items())
    have = f"{sum(n.cpus for n in nodes):g} CPU and {sum(n.gpus for n in nodes):g} GPU"
    raise InputError(
        f"a trial needs {need}, which can never fit here ({have}, and no node to add that would "
        "do); lower actors.cpus, actors.extra_cpus or the number of actors"
        + (", or set train.device=cpu" if gpu_share else "")
    )


def _list_layouts(actors: ActorSettings, gpu_share: float) -> list[list[Bundle]]:
    """Return the possible bundles of one trial, in order of preference."""
    gpu = {"GPU": gpu_share} if gpu_share else {}
    extra, others = {"CPU": float(actors.extra_cpus)}, []
    if actors.samplers and actors.extra_cpus:
        others = [extra | gpu] * (actors.samplers - 1) + [extra] * (actors.scorers - 1)
    if actors.extra_cpus:
        others += [extra | gpu] * (actors.learners - 1)
    elif gpu and actors.learners > 1:
        raise InputError("learners can't share a GPU: set actors.extra_cpus to 1 or more")
    cpu_counts = [actors.cpus] if actors.cpus else [2, 1]
    return [[{"CPU": float(cpu_count), **gpu}, *others] for cpu_count in cpu_counts]


def _distribute_cpus(layout: list[Bundle], capacity: Capacity, trial_count: int) -> list[Bundle]:
    """Return `layout` with the most CPUs for its learner that leave as many trials concurrent."""
    # Ray doesn't say which nodes hold the reserved CPUs, and a trial must not wait for them.
    nodes = [Node(node.cpus - capacity.reserved_cpus, node.gpus) for node in capacity.nodes]
    trial_counts = range(1, trial_count + 1)
    concurrent_count = bisect(trial_counts, False, key=lambda n: not _fits(layout * n, nodes))
    cpu_counts = range(int(layout[0]["CPU"]) + 1, int(max(node.cpus for node in nodes)) + 1)
    for cpu_count in reversed(cpu_counts):
        enlarged = [{"CPU": float(cpu_count)}, *layout[1:]]
        if _fits(enlarged * max(concurrent_count, 1), nodes):
            return enlarged
    return layout


def _has_large_model(settings: Settings) -> bool:
    kinds = {part.kind for part in (parts_of(settings.reward) | settings.checks).values()}
    has_model_partner = settings.partner and settings.partner.kind == "model"
    return bool(settings.policy.model or "reward_model" in kinds or has_model_partner)


def _prefers_gpu_node(settings: Settings, nodes: Sequence[Node]) -> bool:
    """Whether `train.device=auto` should ask the autoscaler for a GPU, as no node has one."""
    can_use_gpu = settings.train.device == "auto" and not settings.rllib
    if not can_use_gpu or any(node.gpus for node in nodes):
        return False
    shares_gpu = settings.actors.learners > 1 and not settings.actors.extra_cpus
    return _has_large_model(settings) and not shares_gpu and torch_has_cuda()


def _share_of_gpu(settings: Settings, nodes: Sequence[Node], trials: int) -> float:
    """What each learner and sampler takes of a GPU: 0 if the trial is to run on CPUs."""
    device, has_large_model = settings.train.device, _has_large_model(settings)
    # NCCL refuses two learners on one GPU.
    share = 1.0 if has_large_model or settings.actors.learners > 1 else 1 / TRIALS_ON_A_GPU
    if device != "auto":
        return share if device == "cuda" else 0
    if settings.rllib or not any(node.gpus for node in nodes) or not torch_has_cuda():
        return 0
    cpus = settings.actors.cpus or 2
    on_cpus = sum(node.cpus // cpus for node in nodes)
    on_gpus = sum(min(node.cpus // cpus, node.gpus / share) for node in nodes)
    return share if has_large_model or on_gpus >= min(on_cpus, trials) else 0


def torch_has_cuda() -> bool:
    """Whether torch was built for GPUs. It is not imported, as that takes seconds."""
    spec = find_spec("torch")
    assert spec and spec.origin
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return bool(version["cuda"] or version["hip"])


def _fits(wanted: Sequence[Bundle], nodes: Sequence[Node]) -> bool:
    free = [[node.cpus, node.gpus] for node in nodes]
    for bundle in wanted:
        cpus, gpus = bundle["CPU"], bundle.get("GPU", 0)
        room = next((node for node in free if node[0] >= cpus and node[1] >= gpus), None)
        if room is None:
            return False
        room[0] -= cpus
        room[1] -= gpus
    return True


def _ask_autoscaler(layout: list[Bundle]) -> bool | None:
    """Return whether the cluster can add nodes for `layout`, or None if there is no answer."""
    with suppress(ImportError, AttributeError):  # A version of Ray without these private names.
        from raydialog.distributed.local_ray.embedded import is_embedded

        if is_embedded():
            return False
    with suppress(ImportError, AttributeError):
        from raydialog.distributed.cluster.autoscaler import can_add

        return can_add(layout)
    return None
