"""Running a Hugging Face model on texts, so that each result depends on its own text alone."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from raydialog.huggingface import load_pretrained
from raydialog.policies.onednn import freeze_layers

LENGTHS = (8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 384, 512)
BATCH_TOKENS = 128


class TextModel:
    """A frozen model that, on one thread, gives a text the same bits whatever it is batched with.

    Rounding depends on a batch's shape, so a text's own length fixes it, and spare rows are filled.
    """

    def __init__(self, name: str, *, classifier: bool = False) -> None:
        self.tokenizer, self.model = load_pretrained(name, classifier=classifier)
        freeze_layers(self.model)
        config = self.model.config
        # RoBERTa's table of positions has two rows that no token can use.
        positions = getattr(config, "max_position_embeddings", LENGTHS[-1] + 2) - 2
        self.window = min(self.tokenizer.model_max_length, positions, LENGTHS[-1])
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0

    @torch.inference_mode()
    def run(
        self,
        read: Callable[[Any, torch.Tensor], torch.Tensor],
        *texts: Sequence[str],
        newest: int | None = None,
    ) -> np.ndarray:
        """A row of `read(outputs, mask)` for each text, or each pair if given two lists.

        A text that is too long loses its end or, given `newest`, all but that many last tokens.
        """
        window = min(self.window, newest or self.window)
        self.tokenizer.truncation_side = "left" if newest else "right"
        encoded = self.tokenizer(
            *map(list, texts),
            truncation=True,
            max_length=window,
            return_attention_mask=True,
            split_special_tokens=True,
        )
        by_length = defaultdict(list)
        for row, ids in enumerate(encoded["input_ids"]):
            by_length[min(window, next(n for n in LENGTHS if n >= len(ids)))].append(row)
        results: dict[int, np.ndarray] = {}
        for length, rows in by_length.items():
            height = max(1, BATCH_TOKENS // length)
            for start in range(0, len(rows), height):
                batch = rows[start : start + height]
                inputs = self._padded(encoded, (batch * height)[:height], length)
                outputs = read(self.model(**inputs), inputs["attention_mask"])
                results.update(zip(batch, outputs.numpy(), strict=False))
        return np.stack([results[row] for row in range(len(results))])

    def _padded(self, encoded: Any, rows: list[int], length: int) -> dict[str, torch.Tensor]:
        inputs = {}
        for key, values in encoded.items():
            pad = self.model.config.pad_token_id if key == "input_ids" else 0
            inputs[key] = torch.tensor([(values[row] + [pad] * length)[:length] for row in rows])
        # A tokenizer with no start token gives an empty text nothing to attend to.
        inputs["attention_mask"][:, 0] = 1
        return inputs
