"""What a learner actor gives its trials: their task, workers and trainer."""

from typing import TYPE_CHECKING

import ray

from raydialog.config.settings import Settings
from raydialog.distributed.actors import ActorPool, RayWorkers, TrialSetup, use_gpus
from raydialog.sweeps.runner import Host, SweepContext
from raydialog.training.task import Task, task_key
from raydialog.training.workers import Workers

if TYPE_CHECKING:
    from raydialog.distributed.data_parallel import LearnerGroup
    from raydialog.training.trainer import Trainer


class ActorHost(Host):
    """Gives a learner actor's trials their task from the object store, and actors of their own."""

    passes_on = (ray.exceptions.RayError, OSError)

    def __init__(self, sweep: SweepContext, cpus: int) -> None:
        super().__init__(sweep, cpus)
        use_gpus(ray.get_gpu_ids())
        self._pool: ActorPool | None = None
        self._group: LearnerGroup | None = None
        self._tasks: dict[str, Task] = {}

    def task(self, settings: Settings) -> Task:
        if (key := task_key(settings)) not in self._tasks:
            self._tasks = {key: ray.get(self.sweep.tasks[key])}
        return self._tasks[key]

    def workers(self, settings: Settings, task: Task) -> Workers:
        if not (settings.actors.samplers and settings.loss.alpha):
            return super().workers(settings, task)
        key = settings.used_actors, bool(settings.policy.model)
        if self._pool is None or self._pool.key != key:
            self._pool = ActorPool(*key)
        reference = self.sweep.tasks[task_key(settings)]
        return RayWorkers(self._pool, TrialSetup(settings, reference, self.cpus), task)

    def trainer(self, settings: Settings, task: Task, workers: Workers) -> "Trainer":
        if settings.rllib:
            from raydialog.distributed.rllib.trainer import RllibTrainer

            return RllibTrainer(settings, task, super().trainer(settings, task, workers), self.cpus)
        if settings.actors.learners == 1:
            return super().trainer(settings, task, workers)
        from raydialog.distributed.data_parallel import DataParallelLearner, LearnerGroup
        from raydialog.training.trainer import PolicyGradientTrainer

        if self._group is None or self._group.is_broken:
            self._group = LearnerGroup(settings)
        learner = DataParallelLearner(settings, task, self.cpus, self._group)
        return PolicyGradientTrainer(settings, task.corpus.train, workers, learner)
