"""What each sweep ran, how the sweeps differ, and which of their metrics are comparable."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from raydialog.analysis.comparisons import on_one_scale
from raydialog.analysis.formats import Column, Table, metric_name
from raydialog.analysis.sweeps import Setting, Sweep, show
from raydialog.analysis.tables import measured
from raydialog.analysis.verdict import Analysis, main_metrics
from raydialog.config.keys import flatten

_MAX_LISTED_VALUES = 12


def build_provenance_table(analysis: Analysis) -> Table:
    """Return the settings, versions and fingerprints, marking the rows in which sweeps differ."""
    metadata = [_collect_metadata(sweep) for sweep in analysis.sweeps]
    keys = dict.fromkeys(key for values in metadata for key in values)
    rows = [[key, *(values.get(key, "") for values in metadata)] for key in keys]
    columns = [Column("key", "key"), *(Column(s.label, s.label) for s in analysis.sweeps)]
    differing = frozenset(index for index, row in enumerate(rows) if len(set(row[1:])) > 1)
    return Table("provenance", columns, rows, differing)


def build_differences_table(provenance: Table) -> Table:
    """Return the marked rows of `provenance`."""
    rows = [provenance.rows[index] for index in sorted(provenance.marked)]
    return replace(provenance, name="differences", rows=rows, marked=frozenset())


def describe_comparability(analysis: Analysis) -> list[str]:
    """Return sentences that state which main metrics are on one scale in all the settings."""
    settings = analysis.settings
    comparable, incomparable = [], []
    for metric in measured(settings, [analysis.metric, *main_metrics(settings)]):
        if all(on_one_scale(settings[0], setting, metric) for setting in settings):
            comparable.append(metric_name(metric))
        else:
            incomparable.append(metric_name(metric))
    sentences = []
    if incomparable:
        sentences.append(
            f"Not comparable: {', '.join(incomparable)}. These are on different scales, so they "
            "are not tested across the runs and are drawn on separate axes."
        )
    if comparable:
        sentences.append(f"Comparable: {', '.join(comparable)}.")
    return sentences


def describe_experiment(setting: Setting) -> dict[str, str]:
    """Return the model, reward, partner and method of `setting`, by title."""
    values = setting.full
    parts = [key.split(".")[2] for key in values if key.startswith("reward.parts.")]
    kind = values.get("reward.function") or values.get("reward.kind")
    rewards = [*dict.fromkeys(parts)] or [str(kind)] * (kind not in (None, "none"))
    partner = next(
        filter(None, (values.get(f"partner.{key}") for key in ("model", "function", "kind"))), ""
    )
    estimator = values.get("loss.estimator")
    method = values.get("rllib.algorithm") or (estimator and f"policy gradient ({estimator})")
    descriptions = {
        "Model": values.get("policy.model") or values.get("policy.kind"),
        "Reward": " + ".join(rewards) or (partner and "from the partner"),
        "Partner": partner,
        "Method": "MLE alone" if setting.is_control else method,
    }
    return {title: str(value) for title, value in descriptions.items() if value}


def _collect_metadata(sweep: Sweep) -> dict[str, str]:
    manifest = sweep.manifest
    metadata = {"corpus": manifest.corpus} | {k: show(v) for k, v in flatten(manifest.settings)}
    for key in manifest.searched:
        values = (show(trial.values.get(key)) for trial in manifest.trials)
        metadata[key] = f"searched: {_join_distinct(values)}"
    metadata |= {f"version.{name}": version for name, version in manifest.versions.items()}
    # Each trial has fingerprints of its own, as "data of TRIAL", and most are the same.
    by_part = defaultdict(list)
    for name, fingerprint in manifest.fingerprints.items():
        if fingerprint:
            by_part[f"fingerprint.{name.partition(' of ')[0]}"].append(fingerprint[:16])
    return metadata | {key: _join_distinct(values) for key, values in by_part.items()}


def _join_distinct(values: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(values))
    return ", ".join(distinct[:_MAX_LISTED_VALUES]) + ", …" * (len(distinct) > _MAX_LISTED_VALUES)
