"""The `audit` command, which tries a reward on bad replies."""

import json
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from raydialog.cli.sweeps import Config, Json, Overrides
from raydialog.terminal import printable, text_table

if TYPE_CHECKING:
    from raydialog.config.settings import Settings
    from raydialog.data.example import Example
    from raydialog.rewards.audit import Finding

log = logging.getLogger(__name__)


def audit(
    config: Config,
    overrides: Overrides = None,
    pairs: Annotated[int, typer.Option(min=2, help="The most validation pairs to use.")] = 200,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Take the real replies from this model."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how an experiment's reward scores corrupted replies beside real ones."""
    import numpy as np

    from raydialog.config.loading import load_experiment
    from raydialog.rewards.audit import PASS_MARK, audit
    from raydialog.rewards.build import build_reward
    from raydialog.rewards.judge import log_usage
    from raydialog.training.task import Tasks

    experiment = load_experiment(config, overrides or [])
    settings = experiment.settings
    for key in experiment.search:
        if key.startswith(("reward.", "data.")):
            log.info(f"{key} is searched: auditing its first value. Give {key}=... for another.")
    corpus = Tasks().corpus(settings)
    reward, size = build_reward(settings.reward, corpus), len(corpus.valid)
    examples = corpus.valid.examples(np.linspace(0, size - 1, min(pairs, size)).round())
    real, source = _real_replies(examples, settings, model)
    findings = audit(reward, examples, real, corpus.tokenizer)
    log_usage(reward.rewards)
    heading = printable(f"{findings[0].replies} validation replies of {corpus.label}, {source}")
    if as_json:
        log.info(heading)
        rows = [
            asdict(finding) | {"parts": dict(zip(reward.names, finding.parts, strict=True))}
            for finding in findings
        ]
        print(json.dumps(rows, indent=2))
        return
    print(f"{heading}\n")
    _show_findings(reward.names, findings)
    # Against itself as the reference, every real reply may score the same. An unrelated one won't.
    correlations = ", ".join(
        f"{'none' if value is None else format(value, '+.2f')} over {kind} replies"
        for kind, value in ((each.kind, each.length_correlation) for each in findings)
        if kind in ("real", "unrelated")
    )
    paying = ", ".join(finding.kind for finding in findings if finding.pays) or "none"
    fooling = ", ".join(finding.kind for finding in findings if finding.fools) or "none"
    print(f"\nRank correlation of the reward with length: {correlations}")
    print(f"Kinds that beat the real reply over {1 - PASS_MARK:.0%} of the time: {paying}")
    print(f"Kinds that the real reply beats under {PASS_MARK:.0%} of the time: {fooling}")


def _real_replies(
    examples: list["Example"], settings: "Settings", model: str | None
) -> tuple[list[str], str]:
    """The replies to corrupt, and a few words on where they are from."""
    if examples[0].reference and not model:
        return [each.reference or "" for each in examples], "each its own reference"
    if model := model or settings.train.start_source or settings.policy.model:
        from raydialog.inference import Model

        log.info("Having %s write %d replies", model, len(examples))
        contexts, tools = [each.messages for each in examples], [each.tools for each in examples]
        written = Model(model).replies(contexts, None, tools, settings.data.max_response)
        return [replies[0] for replies in written], f"written by {model}"
    stand_ins = [each.messages[-1].content for each in (*examples[1:], examples[0])]
    return stand_ins, "for which other prompts stand in. For real ones, give --model"


def _show_findings(names: tuple[str, ...], findings: list["Finding"]) -> None:
    parts = names if len(names) > 1 else ()
    rows = [["reply", "reward", *parts, "real wins", "real loses", "beats unrelated", "trusted"]]
    for finding in findings:
        means = [sum(finding.parts), *finding.parts[: len(parts)]]
        rows.append(
            [
                finding.kind,
                *(f"{mean:.3f}" for mean in means),
                "" if finding.kind == "real" else f"{finding.real_wins:.0%}",
                "" if finding.kind == "real" else f"{finding.real_loses:.0%}",
                "" if finding.kind == "unrelated" else f"{finding.beats_unrelated:.0%}",
                f"{finding.trusted:.0%}",
            ]
        )
    print(text_table(rows))
