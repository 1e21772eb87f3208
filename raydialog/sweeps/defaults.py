"""A sweep's final settings: the defaults that depend on its data, its trials and earlier runs."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from raydialog.config.defaults import CorpusSize
from raydialog.config.experiment import Experiment
from raydialog.config.resolve import unused_keys
from raydialog.errors import InputError
from raydialog.sweeps.earlier import Earlier
from raydialog.sweeps.inheritance import inherit_stored_values
from raydialog.training.task import Tasks

log = logging.getLogger(__name__)


def apply_sweep_defaults(experiment: Experiment, earlier: Earlier, tasks: Tasks) -> Experiment:
    """Return `experiment` with every default, and without the keys that no trial would read."""
    if earlier.settings and earlier.explicit_keys is None:
        experiment = _drop_formerly_dropped_keys(experiment)
    if all(settings.policy.model for settings in experiment.extremes()):
        experiment = experiment.drop_keys(experiment.paper_keys)
    experiment = _apply_reward_default(experiment, earlier)
    # The stored values under `data` decide the corpora, on which other defaults depend.
    experiment = _apply_corpus_defaults(inherit_stored_values(experiment, earlier), tasks)
    searched_before = earlier.manifest.searched if earlier.manifest else ()
    experiment = _drop_unused_keys(experiment, searched_before)
    return inherit_stored_values(_apply_shared_select(experiment), earlier)


def _drop_formerly_dropped_keys(experiment: Experiment) -> Experiment:
    """Resume a sweep of format 1 or 2 without the config's values that it never used."""
    keys = experiment.formerly_dropped_keys
    unread = dict.fromkeys(sorted(keys - {"train.test_pairs"}), "the stored sweep ran without it")
    return replace(experiment.drop_keys(keys), unread={**experiment.unread, **unread})


def _apply_reward_default(experiment: Experiment, earlier: Earlier) -> Experiment:
    """Give plain SFT no reward, and refuse to imply the semantic one for a pretrained policy."""
    trials, keys = experiment.extremes(), experiment.explicit_keys
    if any(settings.reward.kind == "semantic" for settings in earlier.settings.values()):
        return experiment
    names_reward = any(key.startswith(("reward.", "partner.")) for key in keys)
    if not names_reward and not any(settings.loss.alpha for settings in trials):
        return replace(experiment, defaults=replace(experiment.defaults, omits_reward=True))
    if keys.isdisjoint({"reward.kind", "reward.vectors"}) and any(
        settings.policy.model and settings.reward.kind == "semantic" for settings in trials
    ):
        raise InputError(
            "a pretrained policy needs a reward: set reward.function=FILE.py:NAME or reward.kind, "
            "or pass rewards= in Python; for plain SFT, set loss.alpha=0"
        )
    return experiment


def _apply_corpus_defaults(experiment: Experiment, tasks: Tasks) -> Experiment:
    corpora = {settings.data.path: tasks.corpus(settings) for settings in experiment.extremes()}
    sizes = {path: CorpusSize(len(data.train), len(data.valid)) for path, data in corpora.items()}
    has_references = any(corpus.train.has_references for corpus in corpora.values())
    if not has_references and "loss.mle" in experiment.given:
        is_nonzero = float(experiment.given["loss.mle"]) > 0
        unread = {"loss.mle": "the data has no references"} if is_nonzero else {}
        experiment = experiment.drop_keys({"loss.mle"})
        experiment = replace(experiment, unread={**experiment.unread, **unread})
    defaults = replace(experiment.defaults, corpus_sizes=sizes, has_references=has_references)
    return replace(experiment, defaults=defaults)


def _apply_shared_select(experiment: Experiment) -> Experiment:
    """Give all trials with `loss.alpha` above 0 one metric, so that they can be ranked."""
    trials = experiment.extremes()
    ranked = [settings for settings in trials if settings.loss.alpha] or trials
    imitates = all(settings.train.select == "nll" for settings in ranked)
    select = "nll" if imitates else "sampled_reward"
    return replace(experiment, defaults=replace(experiment.defaults, select=select))


def _drop_unused_keys(experiment: Experiment, searched_before: Collection[str]) -> Experiment:
    unused_by_trial = [unused_keys(settings) for settings in experiment.extremes()]
    reasons = {
        key: unused_by_trial[0][key]
        for key in (*experiment.given, *experiment.search)
        if all(key in unused for unused in unused_by_trial)
    }
    keys_by_reason = defaultdict(list)
    for key, reason in {**reasons, **experiment.unread}.items():
        keys_by_reason[reason].append(key)
    if keys_by_reason:
        groups = (f"{', '.join(keys)} ({reason})" for reason, keys in keys_by_reason.items())
        log.warning("Left out, as they can have no effect: %s", "; ".join(groups))
    if not reasons.keys().isdisjoint(searched_before):  # It has a trial for each of their values.
        return experiment
    experiment = experiment.drop_keys(reasons)
    if experiment.tuner.method != "grid" and not experiment.search.keys() - {"seed"}:
        raise InputError(f"tuner.method={experiment.tuner.method} has nothing left to search")
    return experiment
