"""The refusals of trials that could only waste a sweep's time."""

from collections.abc import Iterable, Mapping

from raydialog.config.rewards import parts_of
from raydialog.config.settings import UNREWARDING_PARTNER_KINDS, Settings
from raydialog.data.corpus import Corpus
from raydialog.errors import InputError
from raydialog.evaluation.metrics import NEED_REFERENCES, SECOND_OPINIONS, direction, scales_of
from raydialog.sweeps.earlier import Earlier
from raydialog.training.schedule import Schedule
from raydialog.training.task import Tasks

MOST_TOKENS_A_STEP = 20_000_000


def check_trials(trials: Mapping[str, Settings], earlier: Earlier, tasks: Tasks) -> None:
    """Refuse `trials` that can't work, without building a reward or a partner.

    The trials that `earlier` has pass, so that they resume.
    """
    for name, settings in trials.items():
        corpus, stored = tasks.corpus(settings), earlier.settings.get(name)
        if not stored or stored.train.select != settings.train.select:
            _check_select(settings, corpus)
        if settings.loss.has_mle_steps and not corpus.train.has_references:
            raise InputError(
                f"{corpus.name} has only prompts, and loss.mle, loss.pretrain_epochs and "
                "loss.alternate need references"
            )
        if not stored:
            _check_held_out_partners(settings)
            _check_step_size(settings, len(corpus.train))
            _check_length(settings, len(corpus.train))
    losses = (settings.loss for settings in trials.values())
    if not earlier.settings and not any(loss.alpha or loss.has_mle_steps for loss in losses):
        raise InputError("with loss.mle=0 and loss.alpha=0, no trial would learn anything")


def check_scales_match(trials: Iterable[Settings], select: str, tasks: Tasks) -> None:
    """Refuse `trials` whose values of the metric `select` ASHA can't compare."""
    scales = (tasks.of(settings).scales(settings) for settings in trials)
    if len({tuple(scale[name] for name in scales_of(select)) for scale in scales}) > 1:
        raise InputError(
            f"tuner.asha can't compare these settings: their {select} is on different scales"
        )


def _check_held_out_partners(settings: Settings) -> None:
    if settings.partner is None or any(part.weight for part in parts_of(settings.reward).values()):
        return
    for name, partner in settings.partner.held_out.items():
        if partner.kind in UNREWARDING_PARTNER_KINDS:
            raise InputError(
                f"partner.held_out.{name} would always score 0: a partner of the kind "
                f"{partner.kind} gives no rewards; set reward.kind, or remove that partner"
            )


def _check_select(settings: Settings, corpus: Corpus) -> None:
    metric, loss, parts = settings.train.select, settings.loss, settings.reward_names
    direction(metric)
    if metric.startswith(SECOND_OPINIONS):
        raise InputError(
            f"train.select={metric}: a check or a held-out partner must play no part in a choice"
        )
    if metric in NEED_REFERENCES and not corpus.train.has_references:
        raise InputError(f"train.select={metric}: it needs references, and the data has none")
    if "reward" in metric and not parts:
        raise InputError(f"train.select={metric}: there is no reward; set reward.kind")
    columns = [f"reward/{name}" for name in parts if len(parts) > 1]
    if metric.startswith("reward/") and metric not in columns:
        raise InputError(f"train.select={metric}: use one of {', '.join(['reward', *columns])}")
    if metric in ("kl", "train_reward") and not loss.alpha:
        raise InputError(f"train.select={metric}: a trial with loss.alpha=0 doesn't measure it")
    if metric == "kl" and not loss.kl:
        raise InputError("train.select=kl: it is measured only with loss.kl above 0")


def _check_step_size(settings: Settings, pairs: int) -> None:
    tokens = (
        min(settings.train.batch_size, pairs) * settings.loss.group * settings.data.max_response
    )
    tokens *= settings.partner.max_turns if settings.partner else 1
    if settings.loss.alpha and tokens > MOST_TOKENS_A_STEP:
        raise InputError(
            f"train.batch_size x loss.group x data.max_response"
            f"{' x partner.max_turns' * bool(settings.partner)} is {tokens:,}, "
            f"and the limit is {MOST_TOKENS_A_STEP:,}"
        )


def _check_length(settings: Settings, pairs: int) -> None:
    loss, schedule = settings.loss, Schedule(settings, pairs)
    pretraining, end = schedule.pretraining_steps, schedule.last_step
    if (warm_up := settings.train.warmup_steps) >= end:
        raise InputError(f"train.warmup_steps={warm_up}, but the run ends after {end:,} steps")
    if loss.alpha and pretraining >= end:
        raise InputError(
            f"loss.pretrain_epochs={loss.pretrain_epochs} takes {pretraining:,} steps and the run "
            f"ends after {end:,}, so the reward would never be used; raise train.epochs or "
            "train.max_steps, or set loss.alpha=0 to pre-train only"
        )
