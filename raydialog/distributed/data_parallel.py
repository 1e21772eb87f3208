"""Several learners for one trial, joined by torch.distributed. Each has a share of every batch."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import numpy as np
import psutil
import ray
from torch import Tensor, distributed

from raydialog.config.settings import Settings
from raydialog.distributed.actors import fetch, in_bundle, use_gpus
from raydialog.errors import DivergedError
from raydialog.objectives.losses import Metrics
from raydialog.policies.placement import choose_device
from raydialog.training.checkpoints import Arrays
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.microbatches import DataParallelRank
from raydialog.training.task import Task

_TIMEOUT = timedelta(minutes=30)


def _join(store: Any, rank: int, settings: Settings) -> DataParallelRank:
    learners, address = settings.actors.learners, ray.util.get_node_ip_address()
    # Left alone, both backends listen on whatever the host's name resolves to.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    backend = "nccl" if choose_device(settings.train.device).type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=learners, timeout=_TIMEOUT
    )
    return DataParallelRank(rank, learners, _all_reduce)


def _all_reduce(tensor: Tensor) -> Tensor:
    distributed.all_reduce(tensor)
    return tensor


@ray.remote(num_cpus=0)
class FollowerActor:
    """One of the other learners. If it dies, the whole trial goes back to its checkpoint."""

    def __init__(self) -> None:
        use_gpus(ray.get_gpu_ids())
        self._learners: dict[int, Learner] = {}

    def join(self, host: str, port: int, rank: int, settings: Settings) -> None:
        self._rank = _join(distributed.TCPStore(host, port, timeout=_TIMEOUT), rank, settings)

    def open(self, trial: int, settings: Settings, task: Task, cpus: int) -> None:
        with _leaving_on_errors():
            self._learners[trial] = Learner(settings, task, cpus, self._rank)

    def call(self, trial: int, method: str, *arguments: Any) -> Any:
        with _leaving_on_errors():
            return getattr(self._learners[trial], method)(*arguments)

    def close(self, trial: int) -> None:
        self._learners.pop(trial).close()


@contextmanager
def _leaving_on_errors() -> Iterator[None]:
    try:
        yield
    except DivergedError:
        raise  # All have the same gradient's norm, and so stop at the same place.
    except Exception:
        distributed.destroy_process_group()  # It ends the others' wait for this learner.
        raise


class LearnerGroup:
    """A learner actor's followers. They serve all of its trials, until any of them fails."""

    def __init__(self, settings: Settings) -> None:
        group, actors = ray.util.get_current_placement_group(), settings.actors
        self.followers, self.is_broken, self.trials = [], False, count()
        for rank in range(1, actors.learners):
            options = in_bundle(group.bundle_count - rank if actors.extra_cpus else 0)
            self.followers.append(FollowerActor.options(**options).remote())  # type: ignore[attr-defined]
        fetch([follower.__ray_ready__.remote() for follower in self.followers])

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))  # The store's own would be on every interface.
        port = listener.getsockname()[1]
        store = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        joining = [
            follower.join.remote(host, port, rank, settings)
            for rank, follower in enumerate(self.followers, 1)
        ]
        self.rank = _join(store, 0, settings)
        fetch(joining)

    def together[T](
        self, own: Callable[[], T], method: str, *arguments: Any
    ) -> tuple[T, list[Any]]:
        """Call a method of each follower while this learner does its own part."""
        answers = [getattr(each, method).remote(*arguments) for each in self.followers]
        try:
            return own(), fetch(answers)
        except DivergedError:
            raise
        except Exception:
            try:
                fetch(ray.wait(answers, timeout=5)[0])  # If a follower failed, that is the cause.
            finally:
                self._disband()
            raise

    def _disband(self) -> None:
        for follower in self.followers:
            ray.kill(follower)
        if not self.is_broken:
            distributed.destroy_process_group()
        self.is_broken = True


class DataParallelLearner(Learner):
    """The trial's own learner, which has the others do everything with it."""

    def __init__(self, settings: Settings, task: Task, cpus: int, group: LearnerGroup) -> None:
        self._group, self._trial = group, next(group.trials)
        own = super().__init__
        others = self._trial, settings, ray.put(task), settings.actors.extra_cpus or 1
        group.together(lambda: own(settings, task, cpus, group.rank), "open", *others)

    def update(self, update: UpdateInputs) -> Metrics:
        own, others = self._all("update", update)
        return {name: own[name] + sum(each.get(name, 0) for each in others) for name in own}

    def set_reference(self) -> None:
        self._all("set_reference")

    def read(self, name: str, span: slice) -> np.ndarray:
        if self.vectors[name].is_whole:
            return super().read(name, span)
        own, others = self._all("read", name, span)
        return sum(others, own)

    def write(self, name: str, span: slice, values: np.ndarray) -> None:
        self._all("write", name, span, values)

    def restore(self, small: Arrays) -> None:
        self._all("restore", small)

    def close(self) -> None:
        super().close()
        for follower in [] if self._group.is_broken else self._group.followers:
            follower.close.remote(self._trial)

    def _all(self, method: str, *arguments: Any) -> tuple[Any, list[Any]]:
        def own() -> Any:
            return getattr(Learner, method)(self, *arguments)

        return self._group.together(own, "call", self._trial, method, *arguments)
