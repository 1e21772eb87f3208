"""The plan that every run opens with, and that `--dry-run` prints alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from raydialog.analysis.formats import counted
from raydialog.config.experiment import Axis, Range
from raydialog.config.keys import flatten
from raydialog.config.policies import PretrainedSettings
from raydialog.config.rewards import parts_of
from raydialog.config.settings import Settings
from raydialog.data.corpus import Corpus
from raydialog.data.example import SPLITS
from raydialog.terminal import printable
from raydialog.training.schedule import Schedule

_LABEL_WIDTH = 12


@dataclass(frozen=True)
class RunPlan:
    """What a run will do, as far as its settings and its corpus decide that."""

    name: str
    output_directory: str
    settings: Settings
    """Those of the first trial with `loss.alpha` above 0, or else of the first trial."""
    control: Settings | None
    """Those of the first trial with `loss.alpha=0`, if the sweep has both kinds."""
    corpus: Corpus
    search: Mapping[str, Axis]
    trial_count: int
    uses_ray: bool

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.settings, len(self.corpus.train))

    def format_json(self) -> str:
        """Return the plan as JSON. `step_count` and `evaluation_count` are those of one trial."""
        content = {
            "settings": _flatten_settings(self.settings),
            "control_settings": _flatten_settings(self.control) if self.control else None,
            "search": {
                key: _format_axis(axis) if isinstance(axis, Range) else axis
                for key, axis in self.search.items()
            },
            "trial_count": self.trial_count,
            "step_count": self.schedule.last_step,
            "evaluation_count": self.schedule.count_evaluations(),
            "split_sizes": {name: len(self.corpus.split(name)) for name in SPLITS},
            "uses_ray": self.uses_ray,
            "out": self.output_directory,
        }
        return json.dumps(content, indent=2)

    def format_text(self, ended_count: int = 0) -> str:
        """Return the plan for a terminal. `ended_count` trials were completed by earlier runs."""
        settings, control = self.settings, self.control
        axes = [f"{key}={_format_axis(axis)}" for key, axis in self.search.items()]
        location = "on Ray" if self.uses_ray else "in this process, without Ray"
        rows = {
            "Policy": _describe_policy(settings),
            "Data": _describe_data(self.corpus),
            "Objective": _describe_objective(settings),
            "Estimator": _describe_estimator(settings),
            "Reward": _describe_reward(settings),
            "Partner": _describe_partners(settings),
            "Checks": ", ".join(settings.checks),
            "Steps": self._describe_steps(),
            "Evaluation": self._describe_evaluation(),
            "Selection": f"the best validation {settings.train.select}",
            "Control": control
            and f"{_describe_objective(control)}, selected by {control.train.select}",
            "Search": " ".join(axes),
            "Runs": f"{location}; train.device={settings.train.device}",
        }
        ended = f", {ended_count} of them already done" if ended_count else ""
        trials = counted(self.trial_count, "trial") + ended
        heading = printable(f"{self.name}: {trials}; results in {self.output_directory}")
        lines = (
            f"  {label:{_LABEL_WIDTH}}{printable(text)}" for label, text in rows.items() if text
        )
        return "\n".join([heading, *lines])

    def _describe_steps(self) -> str:
        train, schedule = self.settings.train, self.schedule
        epochs = f"{schedule.last_step / schedule.epoch_steps:.3g}"
        text = (
            f"{schedule.last_step:,} ({epochs} {'epoch' if epochs == '1' else 'epochs'}), "
            f"batch size {train.batch_size}, learning rate {train.learning_rate:g}"
        )
        if schedule.pretraining_steps:
            text += f"; the first {schedule.pretraining_steps:,} use MLE alone"
        return text

    def _describe_evaluation(self) -> str:
        train, schedule = self.settings.train, self.schedule
        valid_count, test_count = len(self.corpus.valid), len(self.corpus.test)
        return (
            f"every {counted(schedule.evaluation_interval, 'step')} and at the end "
            f"({schedule.count_evaluations():,} in all), on "
            f"{min(valid_count, train.evaluate_pairs or valid_count):,} validation pairs; "
            f"the test uses up to {min(test_count, train.test_pairs or test_count):,}"
        )


def _flatten_settings(settings: Settings) -> dict[str, object]:
    return dict(flatten(settings.model_dump(mode="json")))


def _format_axis(axis: Axis) -> str:
    if isinstance(axis, Range):
        return f"{axis.low:g}..{axis.high:g}{':log' if axis.log else ''}"
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in axis)


def _describe_policy(settings: Settings) -> str:
    policy, start = settings.policy, settings.train.start_from
    if isinstance(policy, PretrainedSettings):
        trained = f"LoRA of rank {policy.lora}" if policy.lora else policy.adapter or "all weights"
        text = f"{policy.model}, {trained}"
    else:
        text = f"{policy.kind} of width {policy.width}"
    return f"{text}, starting from {start}" if start else text


def _describe_data(corpus: Corpus) -> str:
    sizes = " / ".join(f"{len(split):,}" for split in corpus.splits)
    unit = "pairs" if corpus.train.has_references else "prompts, with no references"
    return f"{corpus.label}: {sizes} train / valid / test {unit}"


def _describe_objective(settings: Settings) -> str:
    loss, terms = settings.loss, []
    if loss.mle:
        terms.append(f"{loss.mle:g} x NLL of the references")
    if loss.alpha:
        kl = f" + {loss.kl:g} x KL" if loss.kl else ""
        entropy = f" - {loss.entropy:g} x entropy" if loss.entropy else ""
        sampled = f"(policy gradient{kl}{entropy})" if kl or entropy else "policy gradient"
        terms.append(f"{loss.alpha:g} x {sampled}")
    return " + ".join(terms) or "none"


def _describe_estimator(settings: Settings) -> str | None:
    loss = settings.loss
    if settings.rllib:
        return f"RLlib's {settings.rllib.algorithm}"
    if not loss.alpha:
        return None
    return f"{loss.estimator}, {counted(loss.group, 'response')} for each context"


def _describe_reward(settings: Settings) -> str:
    parts = parts_of(settings.reward)
    terms = [
        f"{parts[name].weight:g} x {getattr(parts[name], 'function', name)}"
        if name in parts
        else "the partner's rewards"
        for name in settings.reward_names
    ]
    if not terms:
        return "none"
    return " + ".join(terms) + ("" if settings.loss.alpha else " (measured, not trained on)")


def _describe_partners(settings: Settings) -> str | None:
    if (partner := settings.partner) is None:
        return None
    held_out = f"; held out: {', '.join(partner.held_out)}" if partner.held_out else ""
    return f"{partner.kind}, up to {counted(partner.max_turns, 'turn')}{held_out}"
