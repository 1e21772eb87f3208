"""An exported model's README.md: where it came from, its sweep's verdict, and its settings."""

import logging
import re
import textwrap
from collections.abc import Iterator, Mapping

import yaml

from raydialog.analysis.answer import findings, headline
from raydialog.analysis.cautions import format_warning
from raydialog.analysis.results import MANIFEST
from raydialog.analysis.sweeps import SavedModel, Setting, TrialHistory
from raydialog.analysis.verdict import Analysis, Verdict, analyse
from raydialog.config import redaction
from raydialog.config.keys import flatten, nest
from raydialog.config.settings import Settings
from raydialog.policies.model_folder import ModelFolder
from raydialog.storage import Location
from raydialog.sweeps.earlier import read_earlier
from raydialog.terminal import printable

log = logging.getLogger(__name__)

_NO_VERDICT = (
    "There is none. The sweep that trained this model was not found around its folder, so nothing "
    "here says whether training helped."
)
_PAGE = """\
---
{metadata}---

# {title}

{origin}

Prompt it through its chat template, which writes conversations as they were in training. Prompts
there had up to {data.max_context:,} tokens, and replies up to {data.max_response:,}. Its generation config decodes greedily.

## Verdict

{verdict}

## Settings

{settings}
"""  # noqa: E501


def model_card(saved: ModelFolder, is_encoder_decoder: bool) -> str:
    card = saved.card
    base = getattr(card.policy, "base", None) or card.policy.model or ""
    is_on_hub = redaction.is_hub_name(base)  # The hub refuses any other base_model.
    metadata = {"library_name": "transformers", "tags": ["raydialog"]}
    metadata |= {} if is_encoder_decoder else {"pipeline_tag": "text-generation"}
    metadata |= {"base_model": base} if is_on_hub else {}
    name = base if is_on_hub else redaction.get_base_name(base)
    how = "with adapters, which are merged into its weights" * card.policy.has_adapters
    origin = f"This is {name}, trained by raydialog {how or 'in all of its weights'}."
    origin += " It learned from synthetic dialogues." * card.synthetic
    if sweep_details := _read_sweep(saved):
        verdict, settings = sweep_details[0], sweep_details[1].model_dump(mode="json")
    else:
        log.warning(
            "%s is not in the folder of its sweep, so its card has no verdict", saved.location
        )
        verdict, settings = _NO_VERDICT, card.model_dump(mode="json", include={"policy", "data"})
    settings = nest(redaction.redact_settings(dict(flatten(settings)), include_text=True))
    return _PAGE.format(
        metadata=yaml.safe_dump(metadata),
        title=_as_text(f"{name}, fine-tuned"),
        origin=_as_text(origin),
        data=card.data,
        verdict=verdict,
        # An indented block, as no text inside it can end it.
        settings=textwrap.indent(
            yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "    "
        ),
    )


def _read_sweep(saved: ModelFolder) -> tuple[str, Settings] | None:
    """Return the verdict as Markdown and the trial's settings, if a sweep measured `saved`."""
    if (out := _sweep_around(saved.location)) is None:
        return None
    analysis = analyse([out])
    for verdict in analysis.verdicts:
        for setting, trial, model in _models(verdict):
            has_same_weights = model.weights in (None, saved.fingerprint)
            if model.folder.path == saved.location.path and has_same_weights:
                settings = read_earlier(out).settings
                scope = _place(verdict, setting, trial, model)
                replacements = dict(_list_replacements(analysis, settings))
                markdown = _render_verdict(scope, verdict, analysis, replacements)
                return markdown, settings[trial.record.name]
    return None


def _render_verdict(
    scope: str, verdict: Verdict, analysis: Analysis, replacements: Mapping[str, str]
) -> str:
    """Render the status, text and warnings, after `scope`, which says whom they apply to."""

    def render_text(text: str) -> str:
        return _as_text(redaction.redact_text(text, replacements.items()))

    sentences = [headline(verdict), *findings(verdict, has_table=False, include_warnings=False)]
    warnings = [
        f"- `{warning.kind}`: {render_text(format_warning(warning))}"
        for warning in (*verdict.warnings, *analysis.warnings)
    ]
    paragraphs = [render_text(scope), *map(render_text, sentences), f"Status: `{verdict.status}`"]
    return "\n\n".join(paragraphs + ["Warnings:", "\n".join(warnings)] * bool(warnings))


def _list_replacements(
    analysis: Analysis, settings: Mapping[str, Settings]
) -> Iterator[tuple[str, str]]:
    """Yield each path, URL and trial name that the verdict may quote, with its redacted form."""
    for trial_settings in settings.values():
        values = dict(flatten(trial_settings.model_dump(mode="json")))
        redacted = redaction.redact_settings(values, include_text=True)
        yield from (
            (value, redacted[key])
            for key, value in values.items()
            if value != redacted[key] and len(value) > 1  # A path may be "/".
        )
    for record in analysis.sweeps[0].manifest.trials:
        name = record.name
        yield name, redaction.redact_trial_name(name, record.values, include_text=True)


def _sweep_around(folder: Location) -> Location | None:
    """A model is in SWEEP/TRIAL/model, SWEEP/TRIAL/last or SWEEP/TRIAL/kept/NAME."""
    path, mark, query = (folder.uri, "", "") if folder.is_local else folder.uri.partition("?")
    above = (path.rstrip("/").rsplit("/", n)[0] for n in (2, 3) if n <= folder.path.count("/"))
    places = (Location.of(each + mark + query) for each in above)
    return next((place for place in places if (place / MANIFEST).exists()), None)


def _models(verdict: Verdict) -> Iterator[tuple[Setting, TrialHistory, SavedModel]]:
    for setting in verdict.settings:
        for trial in setting.trials:
            yield from ((setting, trial, model) for model in trial.models.values())


def _place(verdict: Verdict, setting: Setting, trial: TrialHistory, model: SavedModel) -> str:
    """Which of the sweep's models this is, so that it takes no credit that another earned."""
    name, judged = trial.record.name, trial.model
    said = f"This model is from step {model.step:,} of the trial {name}."
    if judged is None:
        said += " That trial has no usable result, so the verdict below is not about this model."
    elif judged.step != model.step:
        said += (
            f" That trial was judged by its model from step {judged.step:,}, so the verdict below "
            "is not about this model."
        )
    elif verdict.subject and setting is not verdict.subject:
        said += f" The verdict below is about another setting, {verdict.subject.label}."
    return said + " It is a control: no reward trained it." * setting.is_control


def _as_text(sentence: str) -> str:
    """Users' names and values are in these sentences, and must not be read as Markdown or HTML."""
    return re.sub(r"[\\`*<\[]", r"\\\g<0>", printable(sentence))
