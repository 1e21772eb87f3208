"""Detecting that a policy's language has collapsed, from its evaluation rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from raydialog.evaluation.metrics import MAX_WORD_REPEATS

MIN_DIVERSITY_RATIO = 0.5
MAX_NLL_RATIO = 1.25


def detect_collapse(
    row: Mapping[str, Any],
    earlier: Sequence[Mapping[str, Any]],
    has_mle: bool = True,
    has_partner: bool = False,
) -> str | None:
    """What, if anything, has gone wrong since the healthy evaluation that best fits the data.

    The fit is judged on training pairs. Overfitting raises the validation NLL too, and that is
    often least while the replies are still too dull to have any variety to lose. Without an MLE
    term nothing asks for the references' style, so a worse fit is no sign by itself. With a partner
    or without references, the right replies may be all alike and unlike any log, so only repeated
    words are a sign.
    """
    healthy = [before for before in earlier if not before["collapsed"]]
    if not healthy or not row["sampled_tokens"]:
        return None
    has_fit = row.get("train_nll") is not None and not has_partner
    anchor = min(healthy, key=lambda before: before["train_nll"]) if has_fit else healthy[0]
    if has_fit and row["train_nll"] <= anchor["train_nll"]:
        return None
    signs = {
        name: has_fit and row[name] < MIN_DIVERSITY_RATIO * anchor[name]
        for name in ("distinct2", "distinct_responses")
    }
    signs["word_repeats"] = row["word_repeats"] > max(MAX_WORD_REPEATS, 2 * anchor["word_repeats"])
    if has_fit and has_mle:
        signs["train_nll"] = row["train_nll"] > MAX_NLL_RATIO * anchor["train_nll"]
    if not any(signs.values()):
        return None
    shown = [*(name for name, seen in signs.items() if seen), "sampled_reward"]
    changes = ", ".join(
        f"{name} {anchor[name]:.3g} -> {row[name]:.3g}"
        for name in shown
        if None not in (anchor[name], row[name])
    )
    return f"since epoch {anchor['epoch']:.3g}, {changes}"
