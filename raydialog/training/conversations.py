"""Playing conversations: the policy and a partner take turns, in many of them at once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from raydialog.config.settings import Settings
from raydialog.data.corpus import Corpus
from raydialog.data.example import Example, Message
from raydialog.errors import InputError
from raydialog.partners.partner import Partner, raise_if_broken
from raydialog.partners.turn import Turn
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.schedule import Stream

if TYPE_CHECKING:
    from raydialog.policies.decoding import Decoding, Generated
    from raydialog.policies.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    """One of the policy's turns: the tokens that it read, and those that it then drew."""

    context: list[int]
    tokens: list[int]
    log_probs: np.ndarray | None
    mask_keys: np.ndarray | None


@dataclass
class Conversation:
    """What followed an opening. Each of its three lists grows as it is played."""

    opening: Example
    later: list[Message] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """What the partner gave for each reply."""
    notes: dict[str, float] = field(default_factory=dict)
    error: InputError | None = None
    """Why the partner gave no answer to the last reply."""

    @property
    def is_refused(self) -> bool:
        """Whether the partner refused or failed on it, in which case it gets no score."""
        return self.error is not None

    def add_answer(self, answer: Turn | InputError) -> bool:
        """Record the partner's `answer` to the last reply, and return whether play continues."""
        if isinstance(answer, InputError):
            # Notes describe the outcome, which is unknown.
            self.error, self.notes, answer = answer, {}, Turn()
        self.rewards.append(answer.reward)
        self.notes |= answer.notes
        self.later += [Message("user", answer.text)] if answer.text else []
        return bool(answer.text) and not answer.done

    @property
    def so_far(self) -> Example:
        return replace(self.opening, messages=[*self.opening.messages, *self.later], is_text=False)

    def as_dict(self) -> dict[str, Any]:
        messages = [{"role": turn.role, "content": turn.content} for turn in self.so_far.messages]
        return {"messages": messages, "notes": self.notes}


def play(
    policy: "Policy",
    partner: Partner,
    logged: Sequence[Example],
    settings: Settings,
    corpus: Corpus,
    how: "Decoding",
) -> list[Conversation]:
    """Play `how.count` conversations from each opening. `how.seed` decides all that is random.

    A conversation that `partner` fails on ends with `is_refused`. If many do, its error is raised.
    """
    assert settings.partner and how.seed is not None
    openings = partner.openings(logged, Stream.PARTNER.seed(how.seed))
    conversations = [Conversation(each) for each in openings for _ in range(how.count)]
    contexts = _contexts(openings, corpus)
    encoded, live = policy.encode(contexts), conversations
    for turn in range(settings.partner.max_turns):
        # A group shares its opening, which is read once.
        this_turn = replace(how, turn=turn, count=1 if turn else how.count)
        drawn = policy.generate(encoded, corpus.max_response, this_turn)
        rows = np.arange(len(live)) // this_turn.count
        _add_replies(live, contexts.take(rows), drawn, corpus.tokenizer.decode(drawn.responses))

        answers = partner.answer(
            [each.so_far for each in live], Stream.PARTNER.seed(how.seed, turn + 1)
        )
        going = np.flatnonzero(list(map(Conversation.add_answer, live, answers, strict=True)))
        errors = [conversation.error for conversation in conversations if conversation.error]
        raise_if_broken(errors, len(conversations), how.count)
        if turn + 1 == settings.partner.max_turns:
            break
        longer = _contexts([live[row].so_far for row in going], corpus)
        # A conversation also ends where the model's window does.
        fitting = np.flatnonzero(longer.lengths <= (corpus.train.room or np.inf))
        if not len(fitting):
            break
        going, longer = going[fitting], longer.take(fitting)
        encoded = policy.encode_after(longer, contexts, encoded, rows[going])
        live, contexts = [live[row] for row in going], longer
    if errors:
        log.info(
            "No score for %d of %d conversations: %s", len(errors), len(conversations), errors[0]
        )
    return conversations


def _contexts(examples: Sequence[Example], corpus: Corpus) -> Sequences:
    messages, tools = [each.messages for each in examples], [each.tools for each in examples]
    return corpus.tokenizer.encode_contexts(messages, corpus.train.max_context, tools)


def _add_replies(
    live: Sequence[Conversation], contexts: Sequences, drawn: "Generated", texts: Sequence[str]
) -> None:
    details = [
        [None] * len(live) if each is None else np.split(each, drawn.responses.starts[1:])
        for each in (drawn.log_probs, drawn.mask_keys)
    ]
    for conversation, text, *reply in zip(
        live, texts, contexts, drawn.responses, *details, strict=True
    ):
        conversation.later.append(Message("assistant", text))
        conversation.replies.append(Reply(*reply))


def as_rollouts(
    conversations: Sequence[Conversation], group: int, policy: "Policy", seed: int
) -> Rollouts:
    """Sampled conversations as the learner reads them, with each reply after its own context.

    Where that context only adds to all that came before, a policy that can read on does so, and
    the added tokens are not drawn ones. Where turns were cut or rewritten, it starts again.
    """
    responses, restarts, drawn, restarted = [], [], [], []
    for conversation in conversations:
        read, response = conversation.replies[0].context, []
        for turn, reply in enumerate(conversation.replies):
            goes_on = not turn or (policy.reads_on and reply.context[: len(read)] == read)
            added = reply.context[len(read) :] if goes_on else []
            restarts += [] if goes_on else [reply.context]
            restarted += [False] * len(added) + [not goes_on] + [False] * (len(reply.tokens) - 1)
            drawn += [False] * len(added) + [True] * len(reply.tokens)
            response += added + reply.tokens
            read = reply.context + reply.tokens
        responses.append(response)
    replies = list(chain.from_iterable(each.replies for each in conversations))
    turns = [turn for each in conversations for turn in range(len(each.replies))]
    return Rollouts(
        Sequences.of(each.replies[0].context for each in conversations[::group]),
        Sequences.of(responses),
        np.array(drawn),
        log_probs=np.concatenate([reply.log_probs for reply in replies]),
        finished=np.isin([response[-1] for response in responses], policy.ends),
        seed=seed,
        mask_keys=np.concatenate([reply.mask_keys for reply in replies]),
        turns=np.repeat(turns, [len(reply.tokens) for reply in replies]),
        restarts=Sequences.of(restarts),
        restarted=np.array(restarted),
        transcripts=[each.as_dict() for each in conversations[:group]],
    )
