"""The training loop of a reward model, which can be stopped and go on to the same weights."""

import logging
import math
import random
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from raydialog.errors import InputError
from raydialog.policies.placement import choose_precision
from raydialog.rewards.feedback.reading import Feedback
from raydialog.rewards.finetuning import objective
from raydialog.rewards.finetuning.folder import Recipe
from raydialog.rewards.finetuning.objective import Group, Tokenize
from raydialog.rewards.models.reward_model import BATCH_TOKENS, forward, skip_unread_tokens
from raydialog.storage import Location

log = logging.getLogger(__name__)

RATE_TIMES_WIDTH = 1e-4 * 384
WARM_UP = 0.1
SECONDS_BETWEEN_REPORTS = 10
SECONDS_BETWEEN_CHECKPOINTS = 60


def train(
    model: Any, tokenize: Tokenize, rows: Sequence[Feedback], recipe: Recipe, checkpoint: Path
) -> None:
    """Train the model in place, from the checkpoint if there is one.

    Nothing is random but the batches, which follow from the seed: the model has no dropout.
    """
    contexts = objective.by_context(objective.standardised(rows))
    per_epoch = math.ceil(len(contexts) / recipe.batch_size)
    total = recipe.epochs * per_epoch
    _freeze_lower_half(model.eval())
    skip_unread_tokens(model)
    peak = recipe.learning_rate or RATE_TIMES_WIDTH / model.config.get_text_config().hidden_size
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, peak, fused=True)
    done = _restore(checkpoint, optimiser) if checkpoint.exists() else 0
    progress, saved = _Progress(done, total), time.monotonic()
    for number in range(done // per_epoch, recipe.epochs):
        chance = random.Random(f"{recipe.seed} {number}")
        steps = objective.epoch(contexts, tokenize, recipe.batch_size, recipe.hardened, chance)
        for groups in steps[done % per_epoch :]:
            share = min((done + 1) / WARM_UP, (total - done) / (1 - WARM_UP), total) / total
            optimiser.param_groups[0]["lr"] = peak * share
            loss = accumulate(model, groups)
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise InputError(f"the fit diverged at step {done + 1}: lower --learning-rate")
            optimiser.step()
            optimiser.zero_grad()
            done += 1
            progress.add(done, loss)
            if time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                _save(checkpoint, optimiser, done)
                saved = time.monotonic()


def _freeze_lower_half(model: Any) -> None:
    """Leave the lower layers as they are, which spares a third of the arithmetic."""
    # Most words are too rare in feedback to learn from, and their table is slow to update.
    model.get_input_embeddings().requires_grad_(False)
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    if len(layers := next(stacks, ())) > 1:
        first_trained = next(layers[len(layers) // 2].parameters())
        body = model.base_model.parameters()
        for weight in takewhile(lambda weight: weight is not first_trained, body):
            weight.requires_grad_(False)


def accumulate(model: Any, groups: Sequence[Group]) -> float:
    """Add the gradient of one step's loss to the model's, and give that loss."""
    step, total = [target for group in groups for target in group.targets], 0.0
    is_bf16 = choose_precision("auto", model.device) == torch.bfloat16
    for batch in _micro_batches(groups):
        sequences = batch.sequences
        with torch.autocast(model.device.type, torch.bfloat16, enabled=is_bf16):
            scores = forward(model, sequences)[:, 0]
        loss = objective.loss(scores, sequences, batch.targets, step)
        loss.backward()
        total += loss.item()
    return total


def _micro_batches(shortest_first: Sequence[Group]) -> Iterator[Group]:
    batch = Group()
    for group in shortest_first:
        height = len(batch.sequences) + len(group.sequences)
        if batch.targets and height * group.width > BATCH_TOKENS:
            yield batch
            batch = Group()
        batch.targets += group.targets
    yield batch


def _save(checkpoint: Path, optimiser: torch.optim.Optimizer, done: int) -> None:
    tensors = {"done": torch.tensor(done)}
    for number, weight in enumerate(optimiser.param_groups[0]["params"]):
        state = {"weight": weight.detach(), **optimiser.state[weight]}
        tensors |= {f"{number}.{name}": tensor.contiguous() for name, tensor in state.items()}
    Location.of(checkpoint).write(safetensors.torch.save(tensors))


def _restore(checkpoint: Path, optimiser: torch.optim.Optimizer) -> int:
    """Load the weights and the optimiser's state, and give the number of steps done."""
    try:
        tensors = safetensors.torch.load(checkpoint.read_bytes())
    except SafetensorError:
        raise InputError(f"{checkpoint} is damaged: remove it, and the fit starts again") from None
    done, weights = int(tensors.pop("done")), optimiser.param_groups[0]["params"]
    for key, tensor in tensors.items():
        number, name = key.split(".")
        weight = weights[int(number)]
        if name == "weight":
            weight.detach().copy_(tensor)
        else:
            optimiser.state[weight][name] = tensor.to(weight.device)
    log.info(f"Resuming after step {done:,}")
    return done


class _Progress:
    """Logs the mean loss and the time left, every few seconds."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total = done, total
        self._began = self._reported = time.monotonic()
        self._losses: list[float] = []

    def add(self, done: int, loss: float) -> None:
        self._losses.append(loss)
        now = time.monotonic()
        if now - self._reported > SECONDS_BETWEEN_REPORTS or done == self._total:
            left = round((now - self._began) / (done - self._first) * (self._total - done))
            log.info(
                f"Step {done:,} of {self._total:,}: loss {fmean(self._losses):.3f}, "
                f"{left // 60}:{left % 60:02} left"
            )
            self._reported, self._losses = now, []
