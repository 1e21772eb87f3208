"""Small transformers with random weights, and trials of them."""

import copy
from functools import cache

import tokenizers
import torch
import transformers

from raydialog.config.keys import validate
from raydialog.config.policies import PretrainedSettings
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.policies.families import family_of
from tests.tiny import tiny_values

WINDOW = 64
_LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.3,
}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
SHAPES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": WINDOW}
    | {"initializer_range": 0.3},
    "t5": _T5 | {"decoder_start_token_id": 0},
    "bart": _BART | {"d_model": 16, "init_std": 0.3, "decoder_start_token_id": 0},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "gemma2": _LLAMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "qwen3_5_text": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    | {f"linear_{name}_head_dim": 4 for name in ("key", "value")}
    | {f"linear_num_{name}_heads": 2 for name in ("key", "value")},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2, "initializer_range": 0.3},
}
HYBRIDS = ["gemma2", "bloom", "lfm2", "qwen3_5_text", "mamba"]
"""Models that have more than plain causal attention, and so take the plain path."""


@cache
def small_tokenizer():
    """Byte-level BPE as GPT-2 has it, whose padding is its end token, but with 300 tokens."""
    pieces = tokenizers.ByteLevelBPETokenizer()
    text = "User: Assistant: " + " ".join(f"w{number}" for number in range(12))
    pieces.train_from_iterator([text, "Assistant:"] * 3, 300, 1, False, ["<end>"])
    backend = tokenizers.Tokenizer.from_str(pieces.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>"
    )


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_tokenizer(template=CHATML, specials=("<|im_start|>", "<|im_end|>")):
    """The small tokeniser with a chat template. Its end of text is not its end of a turn."""
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.add_special_tokens({"additional_special_tokens": list(specials)})
    tokenizer.chat_template = template
    return tokenizer


def save_tiny(folder, kind, tokenizer=None, **options):
    """`kind` is a model type of transformers."""
    tokenizer = tokenizer or small_tokenizer()
    specials = dict.fromkeys(
        ["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id
    )
    options = SHAPES.get(kind, _LLAMA) | specials | options
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **options)
    torch.manual_seed(0)
    auto_class(config).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def plain_model(folder, base=None):
    config = transformers.AutoConfig.from_pretrained(base or folder)
    return (
        auto_class(config)
        .from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        .eval()
    )


def plain_log_probs(model, context, response):
    """Of each of the response's tokens, by the model's own forward pass on this pair alone."""
    tokens = torch.tensor([response])
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([context]), labels=tokens).logits
    else:
        logits = model(input_ids=torch.tensor([context + response])).logits[
            :, len(context) - 1 : -1
        ]
    return logits.log_softmax(dim=2).gather(2, tokens[:, :, None]).flatten()


def tiny_policy(folder, **settings):
    return family_of(PretrainedSettings(model=folder, **settings)).build(
        SubwordTokenizer.read(folder)
    )


def pretrained_values(dialogues, model, **overrides):
    fixed = {"train__batch_size": 4, "train__max_steps": 2, "train__evaluate_pairs": 4}
    # The fields' own defaults, so that a sweep and a `Trial` that is opened directly agree.
    fixed |= {"loss__mle": 1, "loss__kl": 0, "loss__estimator": "moving_average"}
    fixed |= {"train__select": "nll", "train__evaluate_every": None, "train__test_pairs": 4}
    values = tiny_values(
        dialogues, **({"policy__model": model} if model else {}) | fixed | overrides
    )
    return {key: v for key, v in values.items() if key not in ("policy.width", "policy.embedding")}


def pretrained_settings(dialogues, model, **overrides):
    return Resolver()(validate(Settings, pretrained_values(dialogues, model, **overrides)))
