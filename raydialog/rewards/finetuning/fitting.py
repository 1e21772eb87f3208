"""Fitting a reward model on four fifths of the conversations, and testing it on the rest."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from raydialog.data.example import Dialogue
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.huggingface import auto_model, auto_tokenizer, saved_files, window_of
from raydialog.policies.placement import choose_device
from raydialog.policies.policy import seeded
from raydialog.rewards.audit import GENERIC
from raydialog.rewards.feedback.agreement import Agreement, HeldOut, accuracy, correlation
from raydialog.rewards.feedback.hardening import wins_by_kind
from raydialog.rewards.feedback.holding_out import split
from raydialog.rewards.feedback.reading import Feedback
from raydialog.rewards.finetuning import objective
from raydialog.rewards.finetuning.folder import (
    CHECKPOINT,
    FitRecord,
    Recipe,
    claimed,
    earlier_result,
)
from raydialog.rewards.finetuning.training import train
from raydialog.rewards.models.reward_model import (
    ALWAYS_TEMPLATE,
    BATCH_TOKENS,
    ConversationTokenizer,
    example_and_response,
    logits_of,
)
from raydialog.storage import Location

log = logging.getLogger(__name__)

Predictor = Callable[[Sequence[Dialogue]], np.ndarray]
"""Gives a score to the last turn of each conversation."""
CORRUPTED_CONTEXTS = 100
HEAD_SPREAD = 0.02


class RewardModel:
    """A pretrained model with one output, and the tokeniser that is saved beside it."""

    def __init__(self, recipe: Recipe) -> None:
        self.tokenizer = tokenizer = auto_tokenizer(recipe.model)
        with seeded(recipe.seed):
            self.model, lacking = auto_model(
                recipe.model,
                "AutoModelForSequenceClassification",
                num_labels=1,
                ignore_mismatched_sizes=True,  # A classifier's head is replaced.
            )
            # A head with one output is loaded, but its scale is that of another task.
            *_, head = (each for each in self.model.modules() if isinstance(each, torch.nn.Linear))
            torch.nn.init.normal_(head.weight, std=HEAD_SPREAD)
            if head.bias is not None:
                torch.nn.init.zeros_(head.bias)
        body = f"{self.model.base_model_prefix}."
        if missing := [key for key in lacking if key.startswith(body) and ".pooler." not in key]:
            raise InputError(f"{recipe.model} is not a whole model: it has no {missing[0]}")
        config = self.model.config
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        limits = recipe.max_length, tokenizer.model_max_length, window_of(config.to_dict())
        tokenizer.model_max_length = min(filter(None, limits))
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        config.update({ALWAYS_TEMPLATE: True, "problem_type": "regression"})
        self.model.to(choose_device("auto"))
        tokenize = ConversationTokenizer(tokenizer, config)
        self.tokenize = cache(lambda reply: tokenize(*example_and_response(reply)))

    def __call__(self, replies: Sequence[Dialogue]) -> np.ndarray:
        return logits_of(self.model, list(map(self.tokenize, replies)), BATCH_TOKENS)[:, 0]

    def save(self, folder: Path) -> list[str]:
        """Write the model and its tokeniser, and return the names of their files."""
        files = saved_files(self.tokenizer.save_pretrained) | saved_files(
            self.model.save_pretrained
        )
        # The config comes last, as nothing opens the folder without it.
        for name in sorted(files, key=lambda name: name == "config.json"):
            Location.of(folder / name).write(files[name])
        return sorted(files)


def fit(rows: Sequence[Feedback], recipe: Recipe, folder: Path) -> HeldOut:
    """Fit, or go on with the same fit, and leave the model in the folder."""
    conversations, fifths = split([row.replies[0] for row in rows], [row.file for row in rows])
    training, tested = list(compress(rows, fifths != 0)), list(compress(rows, fifths == 0))
    model = RewardModel(recipe)
    _check_replies_fit(rows, model)
    with claimed(folder):
        record = FitRecord.of(recipe, rows)
        if finished := earlier_result(folder, record):
            return finished
        record.write(folder)
        log.info(f"Fitting to {len(training):,} rows on {model.model.device.type}")
        train(model.model, model.tokenize, training, recipe, folder / CHECKPOINT)
        file_names = model.save(folder)
        log.info(f"Testing on {len(tested):,} rows from other conversations")
        predictors: dict[str, Predictor]
        predictors = {"reward model": model, "length": _length_baseline(training)}
        held_out = HeldOut(
            agreements(predictors, tested, conversations[fifths == 0]), wins(model, tested)
        )
        record.model_copy(update={"held_out": held_out, "files": file_names}).write(folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return held_out


def _check_replies_fit(rows: Sequence[Feedback], model: RewardModel) -> None:
    """Tokenise everything, so that a template's refusal comes first, and say what is cut."""
    limit, replies = model.tokenizer.model_max_length, {r for row in rows for r in row.replies}
    if full := sum(len(model.tokenize(reply)) == limit for reply in replies):
        log.warning(
            f"{full:,} of {len(replies):,} conversations fill the limit of {limit:,} tokens, "
            "so their beginnings are left out"
        )


def agreements(
    predictors: dict[str, Predictor], rows: Sequence[Feedback], conversations: np.ndarray
) -> list[Agreement]:
    """Each predictor's correlation with each file of ratings, or accuracy on preferences."""
    found = []
    for file in dict.fromkeys(row.file for row in rows):
        chosen = [row.file == file for row in rows]
        some, units = list(compress(rows, chosen)), conversations[chosen]
        for name, predict in predictors.items():
            scores = predict([reply for row in some for reply in row.replies])
            if some[0].rating is None:
                found.append(accuracy(file, name, scores[::2], scores[1::2], units))
            else:
                ratings = np.array([row.rating for row in some])
                found.append(correlation(file, name, scores, ratings, units))
    return found


def wins(predict: Predictor, rows: Sequence[Feedback]) -> dict[str, float]:
    """How often a context's best reply outscores each kind of corruption of it."""
    contexts = objective.by_context(objective.standardised(rows))
    some = contexts[:: -(-len(contexts) // CORRUPTED_CONTEXTS)]
    if not (made := list(objective.contrasts(some, GENERIC))):
        return {}
    pairs = [(real, objective.saying(real, text)) for _, _, real, text in made]
    scores = predict([reply for pair in pairs for reply in pair])
    return wins_by_kind([kind for _, kind, _, _ in made], scores[::2], scores[1::2])


def _length_baseline(training: Sequence[Feedback]) -> Predictor:
    """A reply's length in words, or minus that if the training rows favour short replies."""

    def lengths(replies: Sequence[Dialogue]) -> np.ndarray:
        return np.array([len(words(reply.turns[-1].content)) for reply in replies], float)

    found = agreements({"length": lengths}, training, np.arange(len(training)))
    lean = np.nansum([a.value if a.measure == "Pearson" else 2 * a.value - 1 for a in found])
    return lambda replies: lengths(replies) * (-1 if lean < 0 else 1)
