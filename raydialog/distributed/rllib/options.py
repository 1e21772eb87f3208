"""From our settings to RLlib's config, refusing whatever it would reject or ignore."""

import difflib
import inspect
import logging
import math
import re
from typing import Any

import ray
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from ray.rllib.algorithms import AlgorithmConfig, APPOConfig, IMPALAConfig, PPOConfig
from ray.rllib.core.rl_module import RLModuleSpec

from raydialog.config.keys import flatten
from raydialog.config.resolve import RLLIB_IMPLIES
from raydialog.config.rewards import AdemSettings, parts_of
from raydialog.config.section import Trait, keys_with
from raydialog.config.settings import RllibSettings, Settings
from raydialog.distributed.rllib.environment import ENVIRONMENT, Problem
from raydialog.distributed.rllib.module import DialogueModule
from raydialog.errors import InputError
from raydialog.rewards.adem.folder import Fitted
from raydialog.storage import user_path

_CONFIGS = {"PPO": PPOConfig, "APPO": APPOConfig, "IMPALA": IMPALAConfig}
# Where RLlib's own would change the task, or the time that it takes.
_DEFAULTS = {
    "gamma": 1.0,  # Less would reward brevity.
    "vf_clip_param": math.inf,  # Errors beyond it get no gradient, and rewards have any scale.
    "shuffle_batch_per_epoch": False,  # An episode's tokens share one pass if they stay together.
}
_COUNTERPARTS = {
    "loss.clip": "clip_param",
    "loss.entropy": "entropy_coeff",
    "loss.passes": "num_epochs",
    "train.learning_rate": "lr",
    "train.tuning_rate": "lr",
    "train.max_grad_norm": "grad_clip",
}


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to log a record: not RLlib's notices about its API, nor an error it will raise."""
    notices = ("on the new API stack! This is the new default", "`RLModule(config=")
    return not record.exc_info and not any(text in record.getMessage() for text in notices)


for _name in ("ray.rllib", "ray.rllib.algorithms.algorithm_config", "ray._common.deprecation"):
    logging.getLogger(_name).addFilter(_is_news)


def algorithm_config(problem: Problem) -> AlgorithmConfig:
    """Return the config with which RLlib samples and learns in the caller's process."""
    if not ray.is_initialized():  # RLlib would start one itself, open to the network.
        raise RuntimeError(
            "RLlib needs Ray: call algorithm_config() and build its algorithm inside "
            "`with raydialog.distributed.connection.connected():`"
        )
    return (
        _build_config(problem.settings)
        .environment(ENVIRONMENT, env_config={"problem": problem}, normalize_actions=False)
        .rl_module(rl_module_spec=RLModuleSpec(DialogueModule, model_config={"problem": problem}))
    )


def checked_config(settings: Settings) -> AlgorithmConfig:
    """Build and check all of RLlib's config that needs no task. It reads the driver's files."""
    for name, part in parts_of(settings.reward).items():
        if isinstance(part, AdemSettings):
            _check_adem(part, f"reward.parts.{name}" if settings.reward.kind == "sum" else "reward")
    return _build_config(settings)


def _check_adem(part: AdemSettings, key: str) -> None:
    """Refuse an ADEM reward, configured at `key`, that could return an untrusted score."""
    model = Fitted.load(user_path(part.path))
    limit = model.max_disagreement if part.max_disagreement is None else part.max_disagreement
    low, high = model.recipe.scale
    # The standard deviation of scores within the scale is at most half of its width.
    if model.recipe.members > 1 and limit < (high - low) / 2:
        raise InputError(
            f"ADEM distrusts scores whose disagreement exceeds {limit:.3g}, and RLlib has no MLE "
            f"term to use for them; set {key}.max_disagreement={high - low:g} to train on "
            "every score, or remove the rllib settings"
        )


def _build_config(settings: Settings) -> AlgorithmConfig:
    _check_ours(settings)
    rllib, episodes = settings.rllib or RllibSettings(), settings.train.batch_size
    config = (
        _CONFIGS[rllib.algorithm]()
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=episodes,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .learners(num_learners=0)
        .reporting(min_time_s_per_iteration=0)
        .debugging(log_sys_usage=False)
    )
    types = _option_types(config)
    options = {key: value for key, value in _DEFAULTS.items() if key in types}
    options |= {key: _option(rllib, key, types) for key in rllib.options}
    try:
        config.training(**options)
        if config.rollout_fragment_length != "auto":  # Or it would set the batch's size instead.
            fragment = math.ceil(config.total_train_batch_size / episodes)
            config.env_runners(rollout_fragment_length=fragment)
        config.copy().validate()
    except (ValueError, TypeError, AssertionError) as error:
        reason = " ".join(str(error).partition("To suppress")[0].split())
        raise InputError(f"{rllib.algorithm} refuses these rllib.options: {reason}") from None
    return config


def _check_ours(settings: Settings) -> None:
    if settings.policy.model:
        raise InputError("RLlib trains the lstm and hred policies, and not pretrained ones")
    implied, pretrains = dict(flatten(RLLIB_IMPLIES)), settings.loss.pretrain_epochs
    unread = keys_with(
        Trait.NOT_RLLIB if pretrains else Trait.NOT_RLLIB | Trait.RLLIB_PRETRAINING, settings
    )
    for key, value in flatten(settings.model_dump(exclude_unset=True)):
        if key in implied:
            if value != implied[key]:
                raise InputError(f"{key}={value}: with RLlib it can only be {implied[key]}")
        elif value and key in unread:
            hint = (
                f"set rllib.options.{_COUNTERPARTS[key]}" if key in _COUNTERPARTS else "remove it"
            )
            raise InputError(f"{key}={value} would have no effect on RLlib; {hint}")


def _option_types(config: AlgorithmConfig) -> dict[str, Any]:
    """The type of each argument of `training`, in the config's class and its parents."""
    methods = (cls.training for cls in type(config).__mro__ if "training" in vars(cls))  # type: ignore[attr-defined]
    return {
        name: parameter.annotation
        for method in methods
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def _option(rllib: RllibSettings, key: str, types: dict[str, Any]) -> Any:
    """Check one option's name, type and range. RLlib checks few, and fails much later."""
    value = rllib.options[key]
    if key not in types:
        nearest = difflib.get_close_matches(key, types, n=1, cutoff=0)[0]
        raise InputError(
            f"{rllib.algorithm} has no option {key}; did you mean rllib.options.{nearest}?"
        )
    try:
        value = TypeAdapter(types[key]).validate_python(value)
    except PydanticUserError:
        reason = "it takes a Python object, which a config can't give"
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it").partition(", unable")[0]
    else:
        least = 1 if re.search("size|num_epochs", key) else 0
        if not isinstance(value, int | float) or least <= value < math.inf:
            return value
        reason = f"it should be finite and at least {least}"
    raise InputError(f"rllib.options.{key}={value}: {reason}")
