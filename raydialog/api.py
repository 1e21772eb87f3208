"""What `import raydialog` offers."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydialog.config.loading import Config, Overrides, load_experiment, parse_overrides
from raydialog.errors import InputError

if TYPE_CHECKING:
    from raydialog.inference import Model
    from raydialog.sweeps.run import Outcome
    from raydialog.sweeps.run_plan import RunPlan

Path = str | os.PathLike[str]
Function = Callable[..., Any]
Rewards = Function | Sequence[Function] | Mapping[str, Function] | None


def train(
    config: Config,
    overrides: Overrides = (),
    out: Path | None = None,
    *,
    data: Any = None,
    rewards: Rewards = None,
    partner: Function | None = None,
) -> "Outcome":
    """Train one trial of a config, without its search, and raise `InputError` if it fails.

    The config is a name, a file or a dict. Overrides are `{"loss.alpha": 0.1}` or
    `["loss.alpha=0.1"]`. `data` is a Dataset, a DatasetDict or a list of rows, and `rewards` are
    functions whose scores are summed, with any `reward.parts` of your own config. `partner` is a
    function that answers the policy. The same `out` resumes.
    """
    outcome = run(config, overrides, out, data, rewards, partner, search=False)
    if outcome.failed:
        raise InputError(f"{outcome.failed[0]} failed: {outcome.errors[0]}")
    return outcome


def sweep(
    config: Config,
    overrides: Overrides = (),
    out: Path | None = None,
    *,
    data: Any = None,
    rewards: Rewards = None,
    partner: Function | None = None,
) -> "Outcome":
    """Run a config's search. A list among the overrides is searched, and a value pins its key."""
    return run(config, overrides, out, data, rewards, partner, search=True)


def load(folder: Path, device: str = "auto") -> "Model":
    """Load a trial's `model` folder, or any Hugging Face model or adapter."""
    from raydialog.inference import Model

    return Model(folder, device)


def evaluate(
    model: Path,
    overrides: Overrides = (),
    *,
    data: Any = None,
    rewards: Rewards = None,
    split: str = "valid",
) -> dict[str, float]:
    """A model's metrics on a split, with its reward if one is given here or in the overrides."""
    from raydialog.inference import evaluate_model

    given, callables = _with_objects(overrides, data, rewards)
    return evaluate_model(os.fspath(model), given, split, callables)


def run(
    config: Config,
    overrides: Overrides,
    out: Path | None,
    data: Any = None,
    rewards: Rewards = None,
    partner: Function | None = None,
    *,
    search: bool,
    live: bool = False,
) -> "Outcome":
    given, callables = _with_objects(overrides, data, rewards)
    if partner is not None:
        if "partner.function" in given or given.get("partner.kind", "callable") != "callable":
            raise InputError("give either partner= or partner.function or partner.kind, not both")
        given["partner.function"] = partner
    given = _without_functions(given, callables)
    if isinstance(config, Mapping):
        config = _without_functions(parse_overrides(config), callables)
    experiment = load_experiment(config, given, search=search)
    # Imported after the settings have been checked, as it takes a second.
    from raydialog.distributed import backend
    from raydialog.sweeps.run import run_sweep

    output_directory = out or _get_default_output(experiment.name, search)
    return run_sweep(experiment, output_directory, backend, callables, live)


def plan_run(config: Config, overrides: Overrides, out: Path | None, *, search: bool) -> "RunPlan":
    """Return what `run` would do with these arguments, and train nothing."""
    experiment = load_experiment(config, overrides, search=search)
    from raydialog.distributed import backend
    from raydialog.sweeps.run import plan_sweep

    return plan_sweep(experiment, out or _get_default_output(experiment.name, search), backend)


def _get_default_output(name: str, search: bool) -> str:
    return f"runs/{name}{'' if search else '-train'}"


def _with_objects(
    overrides: Overrides, data: Any, rewards: Rewards
) -> tuple[dict[str, Any], dict[str, Function]]:
    """The overrides with settings that stand for `data` and `rewards`, and those by name."""
    given, callables = parse_overrides(overrides), _named(rewards)
    if data is not None:
        if "data.path" in given:
            raise InputError("give either data= or data.path, and not both")
        from raydialog.data.readers.sources import store_rows

        given["data.path"] = data if isinstance(data, str | os.PathLike) else store_rows(data)
    if callables:
        if given.setdefault("reward.kind", "sum") != "sum":
            raise InputError("give either rewards= or reward.kind; reward.parts can add to them")
        given |= {f"reward.parts.{name}.kind": "callable" for name in callables}
    return given, callables


def _without_functions(given: dict[str, Any], callables: dict[str, Function]) -> dict[str, Any]:
    """Move each partner's or check's function to `callables`, and leave its kind in its place."""
    keys = [
        key
        for key in given
        if key.startswith(("partner.", "checks.")) and key.endswith(".function")
    ]
    found = {key.removesuffix(".function"): given[key] for key in keys if callable(given[key])}
    callables |= found | callables
    kept = {
        key: value for key, value in given.items() if key.removesuffix(".function") not in found
    }
    return kept | {f"{key}.kind": "callable" for key in found}


def _named(rewards: Rewards) -> dict[str, Function]:
    """Each function by a name that can be a setting's: its key, or else its own."""
    if rewards is None:
        return {}
    if isinstance(rewards, Mapping):
        pairs = list(rewards.items())
    else:
        functions: Sequence[Any] = rewards if isinstance(rewards, list | tuple) else [rewards]
        inner = (getattr(each, "func", each) for each in functions)
        names = (getattr(each, "__name__", type(each).__name__) for each in inner)
        pairs = list(zip(names, functions, strict=True))
    if not pairs or not all(callable(function) for _, function in pairs):
        raise InputError(f"rewards should be functions, not {rewards!r:.80}")
    named: dict[str, Function] = {}
    for name, function in pairs:
        name = re.sub(r"[^\w-]", "", name) or "reward"
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named
