"""Which of a split's prompts lose turns to `data.max_context`, and which can't be made to fit.

Writing every prompt through a chat template would take minutes on a large corpus. So lengths are
estimated from each turn's tokens, and only the prompts near the limit are written out.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raydialog.data.example import ROLES, Message
from raydialog.data.tokenizers.template import ChatTemplate
from raydialog.errors import InputError
from raydialog.sequences import Integers, Sequences

if TYPE_CHECKING:
    from raydialog.data.corpus import Split

log = logging.getLogger(__name__)

_MOST_WRITTEN = 1000
"""How many of the prompts nearest to the limit are written out."""
_SYSTEM, _USER, _TOOL = (ROLES.index(role) for role in ("system", "user", "tool"))


def cut_prompts(split: "Split") -> NDArray[np.bool_]:
    """For each pair, whether its whole context is over the limit."""
    arrays, limit = split.arrays, split.max_context
    if (template := split.tokenizer.template) is None:
        return arrays.token_offsets[arrays.replies] - arrays.token_offsets[arrays.firsts] > limit
    lengths, doubt = estimate_lengths(split, template, arrays.firsts)
    cut, near = lengths > limit, np.flatnonzero(abs(lengths - limit) <= doubt)
    near = near[np.argsort(abs(lengths - limit)[near], kind="stable")[:_MOST_WRITTEN]]
    for pair, example in zip(near, split.examples(near), strict=True):
        prompt = template.fit(example.messages, example.tools, limit)
        cut[pair] = prompt.is_cut or len(prompt.tokens) > limit
    return cut


def check_prompts(split: "Split") -> None:
    """Refuse now whatever would make the template fail in the middle of training."""
    arrays = split.arrays
    if (template := split.tokenizer.template) is None:
        return
    for role in {"system", "tool"} & {ROLES[code] for code in np.unique(arrays.roles)}:
        template.check_writes(role)
    tools, asked = split.json_value(int(arrays.tools.max())), [Message("user", "a")]
    if tools and template.text(asked, tools) == template.text(asked):
        log.warning("The model's chat template leaves out `tools`, so the model won't see them")
    # A strict template minds who speaks first and last, so one pair of each such kind is tried.
    second = np.minimum(arrays.firsts + 1, arrays.replies - 1)
    ends = arrays.roles[[arrays.firsts, second, arrays.replies - 1]]
    kinds = np.ravel_multi_index([*ends, arrays.tools > 0], [len(ROLES)] * 3 + [2])
    split.batch(np.unique(kinds, return_index=True)[1])

    users = np.where(arrays.roles == _USER, np.arange(len(arrays.roles)), 0)
    last_asked = np.maximum(np.maximum.accumulate(users)[arrays.replies - 1], arrays.firsts)
    shortest, doubt = estimate_lengths(split, template, last_asked)
    suspects = np.flatnonzero(shortest + doubt > split.longest_prompt)
    if template.is_plain:  # Without instructions, such a prompt can be cut anywhere.
        suspects = suspects[split.instruction_lengths[suspects] > 0]
    for pair in suspects[np.argsort(-shortest[suspects], kind="stable")[:_MOST_WRITTEN]]:
        split.batch([pair])


def check_lengths(
    prompts: Sequences, contexts: Sequence[Sequence[Message]], limit: int, room: int | None
) -> None:
    """Refuse a prompt that is over the limit even without its older turns."""
    longest = int(prompts.lengths.argmax())
    if (length := int(prompts.lengths[longest])) <= limit:
        return
    way_on = f"data.max_context is {limit:,}; raise it"
    if room is not None and length > room:
        way_on = (
            f"the model's window limits data.max_context to {room:,}; shorten them, or lower "
            "data.max_response"
        )
    last = contexts[longest][-1].content
    raise InputError(
        f"the instructions and the last turn ({last[:40]!r}) take {length:,} tokens, but {way_on}"
    )


def estimate_lengths(
    split: "Split", template: ChatTemplate, starts: Integers
) -> tuple[Integers, Integers]:
    """Each prompt's length if it began at these turns, and how far off that may be."""
    arrays, encode = split.arrays, split.tokenizer.encode_turns
    system, user, assistant = (Message(role, "a") for role in ("system", "user", "assistant"))
    word = len(encode([user]).tokens)
    per_turn = (len(template.tokens([user, assistant, user])) - len(template.tokens([user]))) / 2
    # What the template writes once, for each set of tools with and without instructions.
    has_instructions = split.instruction_lengths > 0
    kinds, kind_of = np.unique(2 * arrays.tools + has_instructions, return_inverse=True)
    fixed = np.array(
        [
            len(template.tokens([system] * (kind % 2) + [user], split.json_value(kind // 2)))
            - (word * (kind % 2) + per_turn)
            for kind in kinds.tolist()
        ]
    )
    is_spoken = arrays.roles != _SYSTEM
    # Templates write tools' calls and results in their own ways, and may drop old reasoning.
    unsure = np.diff(arrays.json_offsets)[arrays.fields] + 40 * (arrays.roles == _TOOL)
    sizes = np.diff(arrays.token_offsets) + is_spoken * (per_turn - word)
    sums = [np.concatenate([[0], np.cumsum(each)]) for each in (sizes, unsure + 3)]
    spoken, doubt = (each[arrays.replies] - each[starts] for each in sums)
    return (fixed[kind_of] + split.instruction_lengths + spoken).round().astype(int), doubt + 8
