"""The selection head: it reads one side's view of a negotiation, and says what that side takes."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from raydialog.data.corpora.dealornodeal import ITEMS
from raydialog.data.corpus import Split
from raydialog.data.example import Message
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.sequences import Sequences

Share = tuple[int, ...] | None
"""How many of each item a side takes, or None if it says that there was no deal."""
_MOST = 4
"""The most that there are of one item."""
_GOAL = 1 + 2 * len(ITEMS)
"""The length of the instructions, in tokens."""
_TOKENS, _WIDTH, _EPOCHS, _BATCH = 80, 64, 12, 64
_LEAST_STEPS = 500
_OTHER_NAMES = {"basketball": "ball", "basketballs": "balls"}


class SelectionHead(nn.Module):
    """An LSTM in each direction, and for each item, attention over what they have read."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary + 1, _WIDTH, padding_idx=vocabulary)
        self.speaker = nn.Embedding(2, _WIDTH)
        self.reader = nn.LSTM(_WIDTH, _WIDTH, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.1)
        self.attention = nn.Linear(2 * _WIDTH, len(ITEMS) + 1)
        self.hidden = nn.Linear(4 * _WIDTH, 2 * _WIDTH)
        self.counts = nn.Linear(2 * _WIDTH, 2 * (_MOST + 1))
        self.deal = nn.Linear(2 * _WIDTH, 1)

    def forward(
        self, views: Sequences, counts: Int[Tensor, "row item"], tokenizer: Tokenizer
    ) -> tuple[Float[Tensor, "row item count"], Float[Tensor, " row"]]:
        """The logits of how many of each item are taken, and the logit of there being a deal."""
        tokens, is_own = _padded(views, tokenizer)
        embedded = self.embedding(tokens)
        # The counts and values, which come first, are read again beside every word.
        inputs = embedded + self.speaker(is_own) + embedded[:, :_GOAL].mean(dim=1, keepdim=True)
        states = self.reader(self.dropout(inputs))[0]
        padding = tokens.eq(len(self.embedding.weight) - 1)[:, :, None]
        attended = (
            self.attention(states).masked_fill(padding, -torch.inf).softmax(dim=1).mT @ states
        )
        both = torch.cat([attended, attended.mean(dim=1, keepdim=True).expand_as(attended)], dim=2)
        hidden = self.hidden(both).relu()
        # "I get one" and "you get one" each speak for a count, which the total then ties together.
        taken, given = self.counts(hidden[:, :-1]).chunk(2, dim=2)
        left = counts[:, :, None] - torch.arange(_MOST + 1)
        logits = (taken + given.gather(2, left.clamp_min(0))).masked_fill(left < 0, -torch.inf)
        return logits, self.deal(hidden[:, -1])[:, 0]

    @torch.inference_mode()
    def shares(
        self,
        tokenizer: Tokenizer,
        views: Sequence[Sequence[Message]],
        counts: Sequence[Sequence[int]],
    ) -> list[Share]:
        """The likeliest feasible share of each view's assistant, or no deal if that is likelier."""
        rows, shares = list(tokenizer.encode_contexts(views, _TOKENS)), dict[int, Share]()
        # Views of one length together, so that no padding makes one depend on the others.
        for length in {len(row) for row in rows}:
            some = [place for place, row in enumerate(rows) if len(row) == length]
            sequences = Sequences.of(rows[place] for place in some)
            logits, deal = self(sequences, torch.tensor([counts[n] for n in some]), tokenizer)
            for place, best, agreed in zip(
                some, logits.argmax(dim=2).tolist(), deal >= 0, strict=True
            ):
                shares[place] = tuple(best) if agreed else None
        return [shares[place] for place in range(len(rows))]


def fit_head(split: Split, seed: int) -> SelectionHead:
    """Learn from the logged outcomes. The items' names are shuffled, which changes nothing."""
    tokenizer, rng = split.tokenizer, np.random.default_rng(seed)
    views, counts, outcomes = logged_outcomes(split)
    sequences = tokenizer.encode_contexts(views, _TOKENS)
    totals, agreed = torch.tensor(counts), torch.tensor([share is not None for share in outcomes])
    shares = torch.tensor([share or (0,) * len(ITEMS) for share in outcomes])
    orders = list(permutations(range(len(ITEMS))))
    renamings = [_renaming(tokenizer.tokens(), order) for order in orders]
    head = SelectionHead(tokenizer.size)
    by_length = np.argsort(sequences.lengths, kind="stable")
    batches = np.array_split(by_length, -(-len(views) // _BATCH))
    epochs = max(_EPOCHS, _LEAST_STEPS // len(batches))
    optimiser = torch.optim.AdamW(head.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, epochs * len(batches) + 1)
    for number in np.concatenate([rng.permutation(len(batches)) for _ in range(epochs)]):
        rows, which = batches[number], rng.integers(len(orders))
        some, moved = sequences.take(rows), np.argsort(orders[which])
        tokens = renamings[which][some.tokens]
        # The instructions list the items in their usual order.
        goals = some.starts[:, None, None] + np.arange(1, _GOAL).reshape(len(ITEMS), -1)
        tokens[goals] = tokens[goals[:, moved]]
        logits, deal = head(Sequences(tokens, some.lengths), totals[rows][:, moved], tokenizer)
        errors = nn.functional.cross_entropy(logits.mT, shares[rows][:, moved], reduction="none")
        loss = nn.functional.binary_cross_entropy_with_logits(deal, agreed[rows].float())
        (loss + (errors.sum(dim=1) * agreed[rows]).mean()).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return head.eval()


def logged_outcomes(split: Split) -> tuple[list[Sequence[Message]], list[list[int]], list[Share]]:
    """Each dialogue, its counts and its share, unless its two sides reported different deals."""
    known = [d for d in split.dialogues() if d.columns["outcome"] not in ("disagree", "disconnect")]
    outcomes = (each.columns["outcome"] for each in known)
    shares = [tuple(outcome) if isinstance(outcome, list) else None for outcome in outcomes]
    return [each.messages for each in known], [each.columns["counts"] for each in known], shares


def _padded(views: Sequences, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """The tokens, padded on the right, and whether the assistant said each."""
    real = np.arange(views.lengths.max()) < views.lengths[:, None]
    tokens = np.full(real.shape, tokenizer.size)
    tokens[real] = views.tokens
    markers = np.where(np.isin(tokens, tokenizer.markers), np.arange(real.shape[1]), 0)
    speakers = np.take_along_axis(tokens, np.maximum.accumulate(markers, axis=1), axis=1)
    is_own = speakers == tokenizer.markers[1]
    return torch.tensor(tokens), torch.tensor(is_own).long()


def _renaming(tokens: Sequence[str], order: Sequence[int]) -> Int[np.ndarray, " token"]:
    """For each token, the one that it becomes if item i is called by the name of item order[i]."""
    numbers, renamed = {token: number for number, token in enumerate(tokens)}, []
    for number, token in enumerate(tokens):
        token = _OTHER_NAMES.get(token, token)
        for item, new in zip(ITEMS, order, strict=True):
            if token.startswith(item):
                number = numbers.get(ITEMS[new] + token.removeprefix(item), number)
        renamed.append(number)
    return np.array(renamed)
