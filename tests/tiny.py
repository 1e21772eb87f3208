"""Small tasks and trials that the tests share."""

import json
from pathlib import Path

import numpy as np

import raydialog
from raydialog.config.keys import validate
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.data.example import Example
from raydialog.data.readers.turns import as_messages
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.storage import Location
from raydialog.training.learner import Learner
from raydialog.training.task import Tasks
from raydialog.training.trainer import PolicyGradientTrainer
from raydialog.training.trial import Trial
from raydialog.training.workers import LocalWorkers


def write_dialogues(path, words=12, dialogues=60, longest=7):
    """Invented dialogues in which each reply repeats some of the turn before it."""
    generator = np.random.default_rng(0)
    vocabulary = [f"w{number}" for number in range(words)]
    with path.open("w") as file:
        for _ in range(dialogues):
            turns = []
            for _ in range(generator.integers(1, 4)):
                said = generator.choice(vocabulary, generator.integers(1, longest + 1)).tolist()
                reply = said[: generator.integers(1, len(said) + 1)]
                turns.append({"speaker": "user", "text": " ".join(said)})
                turns.append({"speaker": "system", "text": " ".join(reply)})
            print(json.dumps({"turns": turns}), file=file)
    return path


def tiny_values(path, **overrides):
    """Dotted settings for a trial of a second or so. Write `loss__alpha` for `loss.alpha`."""
    return {
        "data.path": str(path),
        "data.max_context": 24,
        "data.max_response": 10,
        "policy.width": 16,
        "policy.embedding": 8,
        "reward.kind": "overlap",
        "loss.alpha": 0.5,
        "train.batch_size": 16,
        "train.epochs": 2,
        "train.device": "cpu",
        "train.precision": "float32",
    } | {key.replace("__", "."): value for key, value in overrides.items()}


def tiny_settings(path, **overrides):
    return Resolver()(validate(Settings, tiny_values(path, **overrides)))


def open_trainer(settings, task, cpus=2):
    """With the workers that it uses."""
    workers, learner = LocalWorkers(settings, task, cpus), Learner(settings, task, cpus)
    return PolicyGradientTrainer(settings, task.corpus.train, workers, learner), workers


def open_trial(settings, folder, cpus=2, **options):
    task, folder = Tasks().of(settings), Location.of(folder)
    return Trial(settings, task, folder, *open_trainer(settings, task, cpus), cpus, **options)


def run_trial(settings, folder, cpus=2, **options):
    trial = open_trial(settings, folder, cpus, **options)
    while not trial.finished:
        trial.advance()
    trial.close()
    return trial


def train_here(dialogues, out, **overrides):
    """Through `raydialog.train`, without Ray."""
    config = Path(out).with_name("empty.yaml")
    config.write_text("actors.samplers: 0")
    return raydialog.train(config, tiny_values(dialogues, **overrides), out)


def untimed(rows):
    return [{k: v for k, v in row.items() if not k.endswith("_seconds")} for row in rows]


def asked(contexts, references, responses):
    """A reward's arguments, from three lists of text."""
    return list(map(Example, map(as_messages, contexts), references, strict=False)), responses


def rollouts_of(responses, rewards=None, trusted=True, contexts=None, drawn=None, group=1):
    """Rollouts that are written by hand. A reward is a response's, or a list of its tokens'."""
    responses = Sequences.of(responses)
    drawn = np.ones(len(responses.tokens), bool) if drawn is None else np.array(drawn, bool)
    lengths = np.add.reduceat(drawn, responses.starts, dtype=int)
    by_token = [
        reward if isinstance(reward, list) else [0] * (length - 1) + [reward]
        for length, reward in zip(lengths, rewards or [0] * len(responses), strict=True)
    ]
    return Rollouts(
        contexts or Sequences.of([[3]] * (len(responses) // group)),
        responses,
        drawn,
        log_probs=np.zeros(drawn.sum(), np.float32),
        finished=np.ones(len(responses), bool),
        seed=0,
        mask_keys=np.zeros(drawn.sum(), np.int64),
        rewards=np.concatenate(by_token).astype(np.float32)[:, None],
        trusted=np.full(len(responses), trusted),
        scored=np.ones(len(responses), bool),
    )
