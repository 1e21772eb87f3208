"""`reward-model fit` on the RADE ratings: against TRL's RewardTrainer, and across corpora.

python -m benchmarks.reward_model trl RADE_FILE... [--every 1] [--test-every 1]
python -m benchmarks.reward_model carry-over RADE_FILE... --left-out RADE_FILE

Both take --model, --epochs, --max-length and --seed.

`trl` makes a preference of each pair of replies that the annotators rated side by side. Both
trainers get the same weights, tokens, training pairs and epochs, with no corrupted replies, and are
tested on the same held-out pairs. Only training is timed. TRL has its fastest settings for a CPU.

`carry-over` fits on all the files but one, and tests on that one's held-out fifth.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch

from benchmarks.machine import hardware
from raydialog.config.rewards import SENTENCE_ENCODER
from raydialog.data.example import Dialogue
from raydialog.data.readers.records import read_records
from raydialog.policies.placement import choose_precision
from raydialog.rewards.feedback.agreement import Agreement
from raydialog.rewards.feedback.holding_out import split
from raydialog.rewards.feedback.reading import Feedback, read_feedback
from raydialog.rewards.finetuning.fitting import RewardModel, agreements
from raydialog.rewards.finetuning.folder import CHECKPOINT, Recipe
from raydialog.rewards.finetuning.training import train
from raydialog.rewards.models.encoders import cosines, open_encoder


def preferences(files: Sequence[Path]) -> list[Feedback]:
    """The pairs whose ratings differ, each once."""
    pairs = {}
    for row in (record.fields for file in files for record in read_records(file)):
        worse, better = sorted((row[f"s_{side}"], row[side]) for side in ("output", "reference"))
        if worse[0] < better[0] and worse[1] != better[1]:
            pair = {"context": row["context"], "chosen": better[1], "rejected": worse[1]}
            pairs.setdefault((*row["context"], frozenset([better[1], worse[1]])), pair)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "pairs.jsonl")).write_text("\n".join(map(json.dumps, pairs.values())))
        return read_feedback([path])


def placed(rows: Sequence[Feedback]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's conversation, and whether a fit holds it out."""
    conversations, fifths = split([row.replies[0] for row in rows], [row.file for row in rows])
    return conversations, fifths == 0


def ours(model: RewardModel, rows: Sequence[Feedback], recipe: Recipe) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train(model.model, model.tokenize, rows, recipe, Path(folder, CHECKPOINT))


def theirs(model: RewardModel, rows: Sequence[Feedback], recipe: Recipe) -> None:
    import datasets
    import transformers
    import trl

    # TRL passes a model no token types, so its model is tested without them too.
    with_types, device = model.tokenize, model.model.device
    model.tokenize = lambda reply: tuple(with_types(reply))
    sides = (map(list, map(model.tokenize, row.replies)) for row in rows)
    pairs = [{"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in sides]
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.RewardConfig(
            folder,
            num_train_epochs=recipe.epochs,
            seed=recipe.seed,
            use_cpu=device.type == "cpu",
            bf16=choose_precision("auto", device) == torch.bfloat16,
            gradient_checkpointing=False,
            pad_to_multiple_of=None,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trl.RewardTrainer(
            model.model.requires_grad_(True),
            config,
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=model.tokenizer,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    trainer.accelerator.unwrap_model(model.model, keep_fp32_wrapper=False).eval()


def against_trl(files: Sequence[Path], recipe: Recipe, every: int, test_every: int) -> None:
    from trl import RewardTrainer  # Imported before the clock starts.

    rows, recipe = preferences(files), recipe.model_copy(update={"hardened": False})
    conversations, is_held_out = placed(rows)
    training = list(compress(rows, ~is_held_out & (conversations % every == 0)))
    is_tested = is_held_out & (conversations % test_every == 0)
    print(f"Of {len(rows):,} preferences, {len(training):,} train and {is_tested.sum():,} test")
    for name, run in {RewardTrainer.__name__: theirs, "raydialog": ours}.items():
        model, began = RewardModel(recipe), time.process_time()
        run(model, training, recipe)
        seconds = time.process_time() - began
        tested = list(compress(rows, is_tested))
        (found,) = agreements({name: model}, tested, conversations[is_tested])
        print(f"{_shown(found)}, in {seconds:.0f} CPU seconds", flush=True)


def carry_over(files: Sequence[Path], left_out: Path, recipe: Recipe, every: int) -> None:
    encoder = open_encoder(SENTENCE_ENCODER)

    def cosine(replies: Sequence[Dialogue]) -> np.ndarray:
        texts = [[turn.content for turn in reply.turns] for reply in replies]
        contexts = encoder.contexts([turns[:-1] for turns in texts])
        return cosines(contexts, encoder.replies([turns[-1] for turns in texts]))

    rows, model = read_feedback(files), RewardModel(recipe)
    conversations, is_held_out = placed(rows)
    is_left_out = np.array([row.file == str(left_out) for row in rows])
    is_trained = ~is_held_out & ~is_left_out & (conversations % every == 0)
    is_tested = is_held_out & is_left_out
    print(f"{is_trained.sum():,} ratings train, and {is_tested.sum():,} of {left_out.name} test")
    ours(model, list(compress(rows, is_trained)), recipe)
    predictors = {"reward model": model, "cosine": cosine}
    for found in agreements(predictors, list(compress(rows, is_tested)), conversations[is_tested]):
        print(_shown(found))


def _shown(found: Agreement) -> str:
    return f"{found.predictor}: {found.measure} {found.value:.3f} ± {found.margin:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["trl", "carry-over"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--left-out", type=Path, help="the file that carry-over tests on")
    parser.add_argument("--every", type=int, default=1, help="train on one conversation in so many")
    parser.add_argument("--test-every", type=int, default=1, help="the same for trl's test")
    defaults = Recipe().model_dump(include={"model", "epochs", "max_length", "seed"})
    for key, value in defaults.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=type(value), default=value)
    given = parser.parse_args()
    if given.job == "carry-over" and given.left_out not in given.files:
        parser.error("--left-out must be one of the files")
    recipe = Recipe(**{key: getattr(given, key) for key in defaults})
    print(hardware())
    if given.job == "trl":
        against_trl(given.files, recipe, given.every, given.test_every)
    else:
        carry_over(given.files, given.left_out, recipe, given.every)


if __name__ == "__main__":
    main()
