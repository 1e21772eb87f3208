"""From a config file, shipped or the user's own, and `key=value` overrides to an experiment."""

import difflib
import itertools
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from raydialog.config.defaults import validate_trial
from raydialog.config.experiment import Axis, Experiment, Range, TunerSettings, Value
from raydialog.config.keys import flatten, validate
from raydialog.config.overrides import find_paper_keys, merge_overrides
from raydialog.config.section import Limit, Section, marked_fields, validate_endpoints
from raydialog.errors import InputError

MOST_TRIALS = 20_000
Config = str | os.PathLike[str] | Mapping[str, Any]
"""A shipped config's name, a file, or the settings themselves."""
Overrides = Sequence[str] | Mapping[str, Any]
_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package; a checkout, beside it.
SHIPPED = next(
    folder for root in (_PACKAGE, _PACKAGE.parent) if (folder := root / "tune_configs").is_dir()
)
_MOST_BYTES = 1_000_000
_MOST_LEVELS = 100


class _Tuner(Section):
    tuner: TunerSettings = TunerSettings()


def load_experiment(
    config: Config, overrides: Overrides = (), *, search: bool = True
) -> Experiment:
    """Read and check a config. With `search` false, the config's search is left out."""
    if isinstance(config, Mapping):
        name, written, is_shipped = "custom", parse_overrides(config), False
    else:
        path = find_config(os.fspath(config))
        name, written, is_shipped = path.stem, read_config(path), path.parent == SHIPPED
    description, override_values = written.pop("description", ""), parse_overrides(overrides)
    config_values = {key: value for key, value in written.items() if not key.startswith("search.")}
    searched = {
        key.removeprefix("search."): value
        for key, value in written.items()
        if search and key.startswith("search.")
    }
    if config_values.get("search") == "":
        del config_values["search"]
    merged = merge_overrides(config_values | searched, override_values, is_shipped)
    given = merged.values
    paper_keys = find_paper_keys(config_values if is_shipped else {}, searched | override_values)
    if any(key.startswith(("reward.", "partner.", "policy.model")) for key in override_values):
        description = ""  # It would describe another experiment.

    # A kind chooses its section's class, so it is read before any section can forgive its case.
    given |= {k: v.lower() for k, v in given.items() if k.endswith(".kind") and isinstance(v, str)}

    # These are several layers or trackers at once, and not values to search.
    for key in ("policy.lora_targets", "train.report_to"):
        if isinstance(several := given.get(key), list | tuple):
            given[key] = ",".join(map(str, several))

    tuning = {key: given.pop(key) for key in list(given) if key.partition(".")[0] == "tuner"}
    axes = {key: axis for key, value in given.items() if (axis := _axis(key, value))}
    if axes and not search:
        raise InputError(f"{next(iter(axes))} has several values; `raydialog tune` runs a sweep")
    fixed = {key: _value(value) for key, value in given.items() if key not in axes}
    tuner, unread = validate(_Tuner, tuning).tuner, {}
    if not search:
        tuner, unread = TunerSettings(), dict.fromkeys(tuning, "`train` runs no search")
    elif tuner.method == "grid" and "tuner.draws" in tuning:
        unread = {"tuner.draws": "a grid draws nothing"}
    unread |= {} if is_shipped else merged.dropped
    experiment = Experiment(
        name, fixed, axes, tuner, unread, str(description), paper_keys, merged.formerly_dropped_keys
    )
    # With train.start_from, the sweep drops them once it has read the model.
    return _checked(experiment.drop_keys(paper_keys if "policy.model" in given else ()))


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    if isinstance(overrides, Mapping):
        for key, value in flatten(overrides):
            if key in parsed:
                raise InputError(f"{key} is given twice, both nested and as a dotted key")
            parsed[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return parsed
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} should be key=value, with no spaces in a list")
        is_prose = key.endswith((".instructions", ".end", ".rubric"))
        if text.startswith("[") != text.endswith("]") and not (is_prose or _is_path(text)):
            raise InputError(f"{override!r} has one bracket; write lists without spaces")
        is_list = ("," in text or text.startswith("[")) and not _is_path(text)
        is_list &= not is_prose
        items = [item.strip(" '\"") for item in text.strip("[]").split(",") if item.strip()]
        if key in parsed:
            raise InputError(f"{key} is given twice; a list is written {key}=a,b")
        parsed[key] = items if is_list else text
    return parsed


def _is_path(text: str) -> bool:
    return "://" in text or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (never raises)


def _axis(key: str, value: Any) -> Axis | None:
    if not isinstance(value, list | tuple | range):
        return Range.parse(key, value)
    if not value or any(isinstance(item, list | dict) for item in value):
        raise InputError(f"{key} should be a value, or a list of at least one plain value")
    return tuple(map(_value, value))


def _value(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("", "~", "null") else value


def _checked(experiment: Experiment) -> Experiment:
    """Validate every trial, and give each searched value its real type."""
    search, tuner = dict(experiment.search), experiment.tuner
    ranges = {key: axis for key, axis in search.items() if isinstance(axis, Range)}
    lists = {key: axis for key, axis in search.items() if isinstance(axis, tuple)}
    if "seed" in ranges:
        raise InputError("seed takes a list, such as seed=0,1,2, and not a range")
    if ranges and tuner.method == "grid":
        raise InputError(f"{next(iter(ranges))} is a range: add tuner.method=random or optuna")
    if tuner.method != "grid" and not search.keys() - {"seed"}:
        raise InputError(f"tuner.method={tuner.method} needs a list or range besides the seeds")
    count = math.prod(map(len, lists.values()))
    if tuner.method != "grid":
        count = max(count, tuner.draws * len(lists.get("seed", (0,))))
    if count > MOST_TRIALS:
        raise InputError(f"this search has {count:,} trials, and the limit is {MOST_TRIALS:,}")

    typed: dict[str, dict[Value, None]] = {key: {} for key in lists}
    for values, ends in itertools.product(experiment.grid(), experiment.ends()):
        settings = validate_trial({**experiment.given, **values, **ends})
        validate_endpoints(settings)
        for key, value, marks in marked_fields(settings):
            for mark in marks:
                if isinstance(mark, Limit) and (value or 0) > mark.most:
                    raise InputError(f"{key}={value}: the limit is {mark.most:,}")
            if key in values:
                typed[key][value] = None
    search |= {key: tuple(values) for key, values in typed.items()}
    return replace(experiment, search=search)


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text for pydantic: YAML's own guesses misread 1e-3, 010 and "no"."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node)).strip().lower()
            if key in mapping:
                raise yaml.MarkedYAMLError(None, None, f"{key} is given twice", key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep=True)
        return mapping

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        node = super().compose_node(parent, index)
        # A few nested aliases can stand for billions of settings, or for any depth.
        if is_alias:
            values = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not all(isinstance(value, yaml.ScalarNode) for value in values):
                problem = "an alias may stand only for a value or a list of plain values"
                raise yaml.MarkedYAMLError(None, None, problem, mark)
        return node


def shipped_configs() -> dict[str, str]:
    """Each shipped config's name and description."""
    return {path.stem: read_config(path)["description"] for path in sorted(SHIPPED.glob("*.yaml"))}


def find_config(name: str) -> Path:
    names = [path.stem for path in SHIPPED.glob("*.yaml")]
    if name in names:
        return SHIPPED / f"{name}.yaml"
    if (path := Path(os.path.expanduser(name))).is_file():  # noqa: PTH111 (never raises)
        return path
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else "`raydialog configs` lists them"
    raise InputError(f"{name} is neither a file nor a shipped config; {hint}")


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, as text or lists of text, by dotted key."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for a config")
        content = yaml.load(path.read_bytes(), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} can't be read: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a config") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold settings, as `key: value` lines")
    pairs = list(flatten(content))
    for key, count in Counter(key for key, _ in pairs).items():
        if key.count(".") >= _MOST_LEVELS:
            raise InputError(f"{path} is nested too deeply for a config")
        if count > 1:
            raise InputError(f"{path}: {key} is given twice")
    return dict(pairs)
