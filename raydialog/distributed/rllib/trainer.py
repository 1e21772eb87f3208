"""Training steps that RLlib makes. Pre-training, evaluation and checkpoints stay ours."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from raydialog.config.settings import Settings
from raydialog.distributed.rllib.environment import Problem
from raydialog.distributed.rllib.options import algorithm_config
from raydialog.errors import DivergedError, InputError
from raydialog.training.schedule import Schedule, Stream
from raydialog.training.step_metrics import mean_and_spread
from raydialog.training.task import Task
from raydialog.training.trainer import StepResult, Totals, Trainer

_PREFIX = "rllib/"
_LOGGED = {
    "total_loss": "loss",
    "policy_loss": "policy_loss",
    "mean_pi_loss": "policy_loss",
    "vf_loss": "critic_loss",
    "mean_vf_loss": "critic_loss",
    "entropy": "entropy",
    "gradients_default_optimizer_global_norm": "grad_norm",
    "default_optimizer_learning_rate": "learning_rate",
}
"""Our names for the metrics of RLlib's learners. Their KL is from the last batch's policy."""


class RllibTrainer:
    """A `Trainer` whose step is still `train.batch_size` pairs, so that epochs compare with ours.

    RLlib's batches are counted in tokens: a step runs as many, or as few, as bring it level.
    """

    is_updating = True
    """RLlib changes the weights throughout a step, so a step can't be abandoned."""

    def __init__(self, settings: Settings, task: Task, pretrainer: Trainer, cpus: int) -> None:
        """`pretrainer` makes the steps of MLE, and its policy is kept up with RLlib's."""
        config = algorithm_config(Problem(settings, task))
        self._seed, self._cpus, self._pairs = settings.seed, cpus, len(task.corpus.train)
        self._schedule = Schedule(settings, self._pairs)
        self._sampled_at, self._tokens, self._returns = 0.0, 0, list[float]()
        self._unfinished: dict[str, float] = {}
        # Not a bound method, which RLlib would copy along with this trainer.
        config.callbacks(on_sample_end=lambda samples, **_: self._on_sample(samples))
        self.algorithm = config.build_algo()
        # Set only now, as building pickles the callback and whatever this trainer holds.
        self._pretrainer, self.policy, self._has_our_weights = pretrainer, pretrainer.policy, False
        self.learner, self._logged = pretrainer.learner, dict[str, float]()
        shutil.rmtree(self.algorithm.logdir)  # It makes one in ~/ray_results, and never uses it.
        with suppress(OSError):
            Path(self.algorithm.logdir).parent.rmdir()
        (found,) = self.algorithm.learner_group.foreach_learner(lambda learner: learner)
        self._rllib_learner = found.get()
        self._module = self._rllib_learner.module[DEFAULT_MODULE_ID]
        self._envs = self.algorithm.env_runner.env.unwrapped

    def step(self, done: Totals) -> StepResult:
        if not self._schedule.at(done.step).alpha:
            return self._pretrainer.step(done)
        if not self._has_our_weights:
            self._hand_over(done.step)
        added, returns, epoch = Totals(step=1), [], self._schedule.epoch_steps
        while (done + added).train_pairs * epoch < (done.step + 1) * self._pairs:
            added += self._iterate(Stream.ROLLOUTS.seed(self._seed, (done + added).sampled_tokens))
            returns += self._returns
        if not returns:  # An earlier step's batch was large enough for this one too.
            return StepResult(added)
        logged = self._logged | mean_and_spread(np.array(returns))
        logged["length"] = added.sampled_tokens / len(returns)
        return StepResult(added, {"train_reward": returns}, logged)

    def state_dict(self) -> dict[str, np.ndarray]:
        theirs = {_PREFIX + name: t.numpy().copy() for name, t in self._rllib_state().items()}
        return self._pretrainer.state_dict() | theirs

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        ours = dict(arrays)
        for name, tensor in self._rllib_state().items():
            tensor.copy_(torch.tensor(ours.pop(_PREFIX + name)))
        self._pretrainer.load_state_dict(ours)

    def close(self) -> None:
        self.algorithm.stop()
        self._pretrainer.close()

    def _hand_over(self, step: int) -> None:
        """Give RLlib the weights that pre-training or a checkpoint left."""
        weights, module = self.policy.trained_weights(), self._module
        module.policy.load_weights(weights)
        if hasattr(module, "target"):
            module.target.load_weights(weights)
        self.algorithm.env_runner.module.set_state(module.get_state())
        self._envs.np_random = np.random.default_rng(Stream.ORDER.seed(self._seed, step))
        self._has_our_weights = True

    def _iterate(self, seed: int) -> Totals:
        """Have RLlib sample one batch and learn from it."""
        began, scored = perf_counter(), self._envs.score_seconds
        self._tokens, self._returns = 0, []
        # RLlib draws from the global generators, which other trials in this process share.
        torch.manual_seed(seed)
        np.random.seed(seed)
        torch.set_num_threads(self._cpus)
        torch.set_flush_denormal(True)
        try:
            learned = self.algorithm.train().get("learners", {}).get(DEFAULT_MODULE_ID, {})
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise
        self._logged = {
            ours: float(learned[key]) for key, ours in _LOGGED.items() if key in learned
        }
        weights = self._module.policy.trained_weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise DivergedError
        self.policy.load_weights(weights)
        scored, now = self._envs.score_seconds - scored, perf_counter()
        return Totals(
            train_pairs=len(self._returns),
            sampled_tokens=self._tokens,
            train_seconds=now - began,
            sample_seconds=self._sampled_at - began - scored,
            score_seconds=scored,
            learn_seconds=now - self._sampled_at,
        )

    def _on_sample(self, episodes: list[SingleAgentEpisode]) -> None:
        """Count episodes now, before the learner adds a step to each. Some are unfinished."""
        self._sampled_at = perf_counter()
        self._module.start_values([each.get_rewards() for each in episodes if each.is_done])
        for episode in episodes:
            self._tokens += len(episode)
            reward = self._unfinished.pop(episode.id_, 0.0) + float(episode.get_return())
            if episode.is_done:
                self._returns.append(reward)
            else:
                self._unfinished[episode.id_] = reward

    def _rllib_state(self) -> dict[str, Any]:
        """The value function, PPO's adaptive coefficient and Adam's moments."""
        state = {f"value.{name}": t for name, t in self._module.value.state_dict().items()}
        if hasattr(self._rllib_learner, "curr_kl_coeffs_per_module"):
            state["kl"] = self._rllib_learner.curr_kl_coeffs_per_module[DEFAULT_MODULE_ID].data
        adam = self._rllib_learner.get_optimizer()
        for number, parameter in enumerate(adam.param_groups[0]["params"]):
            if not (moments := adam.state[parameter]):  # As Adam would, at its first step.
                moments["step"] = torch.zeros(())
                moments |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state |= {f"adam.{number}.{key}": tensor for key, tensor in moments.items()}
        return state
