"""A reward model, such as one from TRL's RewardTrainer, which scores a conversation's text."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raydialog.data.example import Dialogue, Example, Message
from raydialog.data.readers.turns import from_json
from raydialog.data.tokenizers.pretrained import plain_template
from raydialog.data.tokenizers.template import ChatTemplate
from raydialog.errors import InputError
from raydialog.huggingface import load_pretrained, window_of
from raydialog.storage import portable_name

if TYPE_CHECKING:
    import torch

Tokens = tuple[int, ...]
BATCH_TOKENS = 4096
ALWAYS_TEMPLATE = "always_chat_template"
"""A key of the config of a model that also reads a plain string's prompt through its template."""


class PairTokens(Tokens):
    """The tokens of a context and a reply, with the token types that tell the two apart."""

    types: Tokens = ()


def transcript(messages: Sequence[Message]) -> str:
    """A context for a model that has no chat template. Several turns are kept apart by labels."""
    if len(texts := [text for turn in messages if (text := turn.content.strip())]) < 2:
        return "".join(texts)
    return "\n".join(f"{turn.role.capitalize()}: {turn.content}" for turn in messages)


class ConversationTokenizer:
    """Turns a conversation and its reply into the tokens that TRL's RewardTrainer would make.

    An encoder with no chat template reads them as a pair of texts, as cross-encoders do.
    """

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._reads_pairs = tokenizer.sep_token and not tokenizer.chat_template
        if self._reads_pairs:
            tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "left"
        else:
            tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        # What is too long is cut here, so transformers' warning of it would mislead.
        tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = (
            True
        )
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._window = min(window_of(config.to_dict()) or 2**62, tokenizer.model_max_length)
        is_causal = tokenizer.eos_token and not tokenizer.sep_token
        self._reads_text = is_causal and not getattr(config, ALWAYS_TEMPLATE, False)

    def __call__(self, example: Example, response: str) -> Tokens:
        """The tokens, without the oldest turns if the model's window needs that."""
        tokenizer, window = self._tokenizer, self._window
        messages = [*example.messages, *(example.later or [Message("assistant", response)])]
        if self._reads_pairs:
            return self._pair(transcript(messages[:-1]), messages[-1].content)
        if example.is_text and self._reads_text:
            text = example.messages[-1].content + " " + response
            tokens = [*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id]
        else:
            tokens = self._template.fit(messages, example.tools, window, cue=False).tokens
        # The first token stays, as that is where an encoder's score is read.
        return (tokens[0], *tokens[1:][1 - window :])

    def _pair(self, context: str, reply: str) -> PairTokens:
        """Only the context is cut, unless the reply alone would fill the window."""
        encode = partial(self._tokenizer, split_special_tokens=True)
        # In lists, as an empty second text would otherwise be taken for none.
        is_room = len(encode([""], [reply])["input_ids"][0]) < self._window
        cut = "only_first" if is_room else "longest_first"
        encoded = encode([context], [reply], truncation=cut, max_length=self._window)
        tokens = PairTokens(encoded["input_ids"][0])
        tokens.types = tuple(encoded.get("token_type_ids", [()])[0])
        return tokens


def example_and_response(reply: Dialogue) -> tuple[Example, str]:
    """A conversation as a reward is asked to score its last turn."""
    *context, last = reply.turns
    tools = from_json(reply.tools) or None
    return Example(context, tools=tools, is_text=reply.is_text, later=[last]), last.content


def skip_unread_tokens(model: Any) -> None:
    """Spare a BERT most of its last layer: its head reads only the first token."""
    if model.config.model_type in ("bert", "roberta", "xlm-roberta", "electra"):
        attention = model.base_model.encoder.layer[-1].attention
        attention.output.register_forward_pre_hook(
            lambda _, states: tuple(each[:, :1] for each in states)
        )


def forward(model: Any, sequences: Sequence[Tokens]) -> "torch.Tensor":
    """A sequence classifier's logits for one batch."""
    import torch

    width, pad = max(map(len, sequences)), model.config.get_text_config().pad_token_id
    tokens = torch.tensor([row + (pad,) * (width - len(row)) for row in sequences])
    mask = torch.arange(width) < torch.tensor(list(map(len, sequences)))[:, None]
    inputs = {"input_ids": tokens, "attention_mask": mask.long()}
    if any(types := [row.types for row in sequences if isinstance(row, PairTokens)]):
        inputs["token_type_ids"] = torch.tensor([row + (0,) * (width - len(row)) for row in types])
    return model(**{name: value.to(model.device) for name, value in inputs.items()}).logits.float()


def logits_of(model: Any, sequences: Sequence[Tokens], batch_tokens: int) -> np.ndarray:
    """The logits of each sequence. A repeated one is run once, and alike lengths together."""
    import torch

    distinct = sorted(set(sequences), key=lambda tokens: (-len(tokens), tokens))
    with torch.inference_mode():
        logits = torch.cat([forward(model, batch) for batch in _batches(distinct, batch_tokens)])
    rows = {tokens: row for row, tokens in enumerate(distinct)}
    return logits.cpu().numpy()[[rows[tokens] for tokens in sequences]]


def _batches(longest_first: list[Tokens], limit: int) -> Iterator[list[Tokens]]:
    start = 0
    while start < len(longest_first):
        stop = start + max(limit // len(longest_first[start]), 1)
        yield longest_first[start:stop]
        start = stop


class ConversationModel:
    """A sequence classifier that reads whole conversations. It is loaded on first use.

    On a CPU each conversation is run alone, so that no score's rounding depends on another.
    """

    def __init__(self, name: str) -> None:
        self._name = portable_name(name)

    def __getstate__(self) -> dict[str, str]:
        return {"_name": self._name}

    def logits(self, examples: Sequence[Example], responses: Sequence[str]) -> np.ndarray:
        tokenize, model = self._loaded
        can_pad = model.config.get_text_config().pad_token_id is not None
        batch_tokens = BATCH_TOKENS if can_pad and model.device.type != "cpu" else 0
        return logits_of(model, list(map(tokenize, examples, responses, strict=True)), batch_tokens)

    @cached_property
    def _loaded(self) -> tuple[ConversationTokenizer, Any]:
        from raydialog.policies.onednn import freeze_layers
        from raydialog.policies.placement import choose_device

        tokenizer, model = load_pretrained(self._name, classifier=True)
        skip_unread_tokens(model)
        freeze_layers(model.to(choose_device("auto")))
        return ConversationTokenizer(tokenizer, model.config), model


class RewardModelReward(ConversationModel):
    """The model's raw score."""

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> np.ndarray:
        if (logits := self.logits(examples, responses)).shape[1] != 1:
            raise InputError(
                f"{self._name} has {logits.shape[1]} outputs, and a reward model has one; "
                "use reward.kind=classifier with a label"
            )
        return logits[:, 0]
