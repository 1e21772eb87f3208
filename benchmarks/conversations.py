"""Conversations played and learned from in a second, and how their time grows with their turns.

    python -m benchmarks.conversations negotiation
    python -m benchmarks.conversations turns [key=value ...]

The first needs the corpus of Deal or No Deal, and trains the partner if the cache lacks it.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from benchmarks.machine import hardware
from benchmarks.plain import PAD, PlainSeq2Seq, padded, unpadded, write
from raydialog.config.loading import load_experiment
from raydialog.config.settings import Settings
from raydialog.data.corpora.dealornodeal import END_OF_TALK
from raydialog.data.example import Example, Message
from raydialog.partners.negotiation.partner import NegotiationPartner, other_side
from raydialog.training.learner import Learner
from raydialog.training.task import Task, Tasks
from raydialog.training.trainer import PolicyGradientTrainer, Totals
from raydialog.training.workers import LocalWorkers

CPU = torch.device("cpu")


def seconds_a_step(step: Callable[[int], object], steps: int, warm_up: int = 2) -> float:
    for number in range(warm_up):
        step(number)
    began = time.perf_counter()
    for number in range(warm_up, warm_up + steps):
        step(number)
    return (time.perf_counter() - began) / steps


def ours(settings: Settings, task: Task, steps: int, warm_up: int = 2) -> float:
    """The seconds that a conversation takes."""
    cpus = torch.get_num_threads()
    workers, learner = LocalWorkers(settings, task, cpus), Learner(settings, task, cpus)
    trainer = PolicyGradientTrainer(settings, task.corpus.train, workers, learner)
    seconds = seconds_a_step(lambda number: trainer.step(Totals(number)), steps, warm_up)
    trainer.close()
    workers.close()
    torch.set_num_threads(cpus)
    return seconds / (settings.train.batch_size * settings.loss.group)


class PlainNegotiation:
    """The same models and selection head in plain PyTorch, with padded batches of any size."""

    def __init__(self, settings: Settings, task: Task) -> None:
        assert task.partners and isinstance(task.partners.training, NegotiationPartner)
        self._partner, self._settings, self._corpus = task.partners.training, settings, task.corpus
        shape = self._partner.weights, task.corpus.tokenizer.start, task.corpus.tokenizer.end
        self._model, self._other = PlainSeq2Seq(*shape), PlainSeq2Seq(*shape)
        self._optimiser = torch.optim.Adam(self._model.parameters(), settings.train.learning_rate)

    def step(self, pairs: np.ndarray, group: int, with_mle: bool) -> None:
        split, model, tokenizer = self._corpus.train, self._model, self._corpus.tokenizer
        openings = split.examples(split.first_pairs(pairs))
        games = [
            replace(each, messages=list(each.messages)) for each in openings for _ in range(group)
        ]
        live, losses, tokens = list(range(len(games))), torch.zeros(len(games)), 0
        assert self._settings.partner
        for _ in range(self._settings.partner.max_turns):
            for speaker, role in ((model, "assistant"), (self._other, "user")):
                if live := [n for n in live if END_OF_TALK not in games[n].messages[-1].content]:
                    views = [
                        games[n].messages if speaker is model else other_side(games[n])
                        for n in live
                    ]
                    with torch.set_grad_enabled(speaker is model):
                        contexts = tokenizer.encode_contexts(views, split.max_context)
                        encoded = speaker.encode(padded(contexts, CPU))
                    written = self._write(speaker, encoded)
                    for n, text in zip(live, tokenizer.decode(unpadded(written)), strict=True):
                        games[n].messages.append(Message(role, text))  # type: ignore[attr-defined]
                    if speaker is model:
                        each = model.token_losses(written, encoded).sum(dim=1)
                        losses = losses.index_add(0, torch.tensor(live), each)
                        tokens += int((written != PAD).sum())
        self._learn(games, losses / tokens, pairs if with_mle else None)

    @torch.no_grad()
    def _write(self, model: PlainSeq2Seq, encoded: tuple) -> torch.Tensor:
        def cooled(tokens: torch.Tensor, state: tuple) -> tuple:
            logits, state = model(tokens, *encoded[:2], state)
            return logits / self._settings.sampling.temperature, state

        first = torch.full((len(encoded[0]), 1), model.start)
        return write(cooled, first, encoded[2], model.end, self._corpus.max_response, False)

    def _learn(
        self, games: Sequence[Example], losses: torch.Tensor, pairs: np.ndarray | None
    ) -> None:
        scores = torch.tensor([score for score, _ in self._partner.outcomes(games)])
        loss, model = (losses * (scores - 5)).sum(), self._model
        if pairs is not None:
            batch = self._corpus.train.batch(pairs)
            nll = model.token_losses(
                padded(batch.references, CPU), model.encode(padded(batch.contexts, CPU))
            )
            loss = loss + nll.sum() / len(batch.references.tokens)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()


def negotiation() -> None:
    settings = load_experiment("negotiation", search=False).settings
    assert settings.partner
    settings = settings.model_copy(
        update={"partner": settings.partner.model_copy(update={"held_out": {}})}
    )
    task, size, group = Tasks().of(settings), settings.train.batch_size, settings.loss.group
    order = np.random.default_rng(0).permutation(len(task.corpus.train))
    batched, single = PlainNegotiation(settings, task), PlainNegotiation(settings, task)
    seconds = {
        "raydialog": ours(settings, task, steps=15),
        "plain PyTorch, batched": seconds_a_step(
            lambda n: batched.step(order[n * size :][:size], group, True), 10
        )
        / (size * group),
        "plain PyTorch, one at a time": seconds_a_step(
            lambda n: single.step(order[n : n + 1], 1, n % group == 0), 100
        ),
    }
    for name, each in seconds.items():
        print(
            f"{name}: {1 / each:.1f} conversations/s, {each / seconds['raydialog']:.1f}x our time"
        )


def turns(overrides: Sequence[str]) -> None:
    tasks = Tasks({"partner": lambda messages: "Please tell me more about that."})
    config = {"partner.kind": "callable", "loss": {"estimator": "grpo", "group": 4, "mle": 0}}
    for count in (4, 10, 40):
        settings = load_experiment(config, [*overrides, f"partner.max_turns={count}"]).settings
        steps = 1 if settings.policy.model else 3
        seconds = ours(settings, tasks.of(settings), steps, warm_up=count == 4)
        print(f"{count} turns: {1000 * seconds:.1f} ms each, {1000 * seconds / count:.2f} a turn")


if __name__ == "__main__":
    print(hardware())
    negotiation() if sys.argv[1] == "negotiation" else turns(sys.argv[2:])
