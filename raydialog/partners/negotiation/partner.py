"""The negotiation partner: a frozen supervised model, and a selection head that scores the deal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import safetensors.numpy

from raydialog import fingerprints
from raydialog.config.policies import PolicySettings
from raydialog.config.settings import SamplingSettings
from raydialog.data.corpora.dealornodeal import END_OF_TALK, instructions
from raydialog.data.corpus import Corpus
from raydialog.data.example import Example, Message
from raydialog.partners.partner import Partner
from raydialog.partners.turn import Turn
from raydialog.policies.families import Weights, family_of

HEAD_FILE = "selection_head.safetensors"


class NegotiationPartner(Partner):
    """Bargains from the other side's values.

    When either side ends the talk, the selection head reads each side's view. The policy earns its
    share's value if the two shares fit together.
    """

    def __init__(
        self,
        shape: PolicySettings,
        weights: Weights,
        head: bytes,
        corpus: Corpus,
        temperature: float,
    ) -> None:
        self.weights, self._shape, self._head_file = weights, shape, head
        self._tokenizer, self._limits = (
            corpus.tokenizer,
            (corpus.train.max_context, corpus.max_response),
        )
        self._sampling = SamplingSettings(temperature=temperature) if temperature else None
        self.fingerprint = fingerprints.of_bytes(safetensors.numpy.save(dict(weights)) + head)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_policy", "_head")
        }

    def files(self) -> Mapping[str, bytes]:
        return {HEAD_FILE: self._head_file}

    def openings(self, logged: Sequence[Example], seed: int) -> list[Example]:
        """Where the log has the other side speak first, this partner does, in its own words."""
        openings = [replace(each, messages=each.messages[:1]) for each in logged]
        first = [place for place, each in enumerate(logged) if len(each.messages) > 1]
        for place, text in zip(first, self._say([openings[n] for n in first], seed), strict=True):
            openings[place] = _with(openings[place], Message("user", text))
        return openings

    def answer(self, conversations: Sequence[Example], seed: int) -> list[Turn]:
        talking = [n for n, each in enumerate(conversations) if not _has_ended(each)]
        texts = dict(
            zip(talking, self._say([conversations[n] for n in talking], seed), strict=True)
        )
        later = [
            _with(each, Message("user", texts[n])) if n in texts else each
            for n, each in enumerate(conversations)
        ]
        turns = [Turn(texts.get(n), notes=_NO_DEAL) for n in range(len(later))]
        ended = [n for n, each in enumerate(later) if _has_ended(each)]
        for n, (score, notes) in zip(ended, self.outcomes([later[n] for n in ended]), strict=True):
            turns[n] = Turn(texts.get(n), score, done=True, notes=notes)
        return turns

    @cached_property
    def _policy(self) -> Any:
        policy = family_of(self._shape).build(self._tokenizer)
        policy.load_weights(self.weights)
        return policy

    @cached_property
    def _head(self) -> Any:
        return load_head(self._head_file, self._tokenizer.size)

    def _say(self, conversations: Sequence[Example], seed: int) -> list[str]:
        import torch

        from raydialog.policies.decoding import Decoding

        if not conversations:
            return []
        policy, how = self._policy, Decoding(sampling=self._sampling, seed=seed)
        views = self._tokenizer.encode_contexts(
            list(map(other_side, conversations)), self._limits[0]
        )
        with torch.inference_mode():
            written = policy.generate(policy.encode(views), self._limits[1], how).responses
        return [text or "..." for text in self._tokenizer.decode(written)]

    def outcomes(self, ended: Sequence[Example]) -> list[tuple[float, dict[str, float]]]:
        """The score and the notes of each conversation, as the selection head reads it."""
        views = [each.messages for each in ended] + list(map(other_side, ended))
        counts = [each.columns["counts"] for each in ended]
        shares = self._head.shares(self._tokenizer, views, counts * 2)
        own, others = shares[: len(ended)], shares[len(ended) :]
        return list(map(outcome, (each.columns for each in ended), own, others, strict=True))


_NO_DEAL = {"agreed": 0.0, "partner_score": 0.0, "pareto": 0.0}


def outcome(
    scenario: Mapping[str, Any], ours: Sequence[int] | None, theirs: Sequence[int] | None
) -> tuple[float, dict[str, float]]:
    """The policy's score and the notes on the deal, from what each side says that it takes."""
    counts, values, others = (np.array(scenario[k]) for k in ("counts", "values", "partner_values"))
    if ours is None or theirs is None or (np.add(ours, theirs) != counts).any():
        return 0.0, _NO_DEAL
    score, partner_score = values @ ours, others @ theirs
    splits = np.array(list(product(*(range(count + 1) for count in counts))))
    gains = np.stack([splits @ values - score, (counts - splits) @ others - partner_score])
    is_pareto = not ((gains >= 0).all(axis=0) & (gains > 0).any(axis=0)).any()
    notes = {"agreed": 1.0, "partner_score": float(partner_score), "pareto": float(is_pareto)}
    return float(score), notes


def other_side(conversation: Example) -> list[Message]:
    """The conversation as the partner sees it, with its own values in place of the policy's."""
    columns = conversation.columns
    spoken = (turn for turn in conversation.messages if turn.role != "system")
    swapped = (Message("user" if t.role == "assistant" else "assistant", t.content) for t in spoken)
    return [instructions(columns["counts"], columns["partner_values"]), *swapped]


def load_head(content: bytes, vocabulary: int) -> Any:
    import safetensors.torch

    from raydialog.partners.negotiation.selection_head import SelectionHead
    from raydialog.policies.policy import seeded

    with seeded(0):
        head = SelectionHead(vocabulary)
    head.load_state_dict(safetensors.torch.load(content))
    return head.eval()


def _has_ended(conversation: Example) -> bool:
    return any(END_OF_TALK in turn.content for turn in conversation.messages[-2:])


def _with(conversation: Example, message: Message) -> Example:
    return replace(conversation, messages=[*conversation.messages, message])
