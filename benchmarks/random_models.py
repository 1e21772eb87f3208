"""Models with random weights and dialogues of random words, in the sizes of real ones."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from raydialog.huggingface import quiet

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "1.2B": (128_256, 2048, 8192, 16, 32, 8, True),  # As Llama 3.2 1B.
    "7.6B": (152_064, 3584, 18_944, 28, 28, 4, False),  # As Qwen2.5 7B.
    "tiny": (9000, 64, 128, 2, 4, 2, True),
}
WORDS = 8000
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_llama(folder: Path, shape: str, device: str = "cpu") -> str:
    """A chat model in bf16, whose tokens are the words of `write_dialogues`."""
    config = transformers.LlamaConfig(
        **dict(zip(_SIZES + _HEADS, SHAPES[shape], strict=True)), bos_token_id=0, eos_token_id=0
    )
    words = ["<end>", "system", "user", "assistant"]
    words += [f"w{number}" for number in range(config.vocab_size - len(words))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE
    )
    torch.manual_seed(0)
    with quiet(), torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def write_dialogues(path: Path, count: int, turns: int, system_words: int = 0) -> str:
    """Turns of about 18 words, which are as frequent as Zipf's law has them."""
    generator, chances = np.random.default_rng(0), 1 / np.arange(1, WORDS + 1)

    def text(length: int) -> str:
        return " ".join(f"w{n}" for n in generator.choice(WORDS, length, p=chances / chances.sum()))

    system = [{"role": "system", "content": text(system_words)}] if system_words else []
    with path.open("w") as file:
        for _ in range(count):
            lengths = generator.gamma(2.5, 7, turns).astype(int) + 1
            said = [
                {"role": ("user", "assistant")[turn % 2], "content": text(length)}
                for turn, length in enumerate(lengths)
            ]
            print(json.dumps({"messages": system + said}), file=file)
    return str(path)


def write_vectors(path: Path, width: int = 300) -> str:
    with path.open("w") as file:
        for number, row in enumerate(np.random.default_rng(0).normal(size=(WORDS, width))):
            print(f"w{number}", *(f"{value:.2f}" for value in row), file=file)
    return str(path)
