"""Decides whether a row's system prompt is part of its identity, from version 2 hashes.

Usually it is not: one question under several system prompts is one conversation. The exception
is a task row, whose system prompt holds the task and whose other context is constant.
"""

from collections import Counter
from collections.abc import Sequence

from raydialog.data.hashing import NEW_ROW, SYSTEM, WORD_BYTES, Row, get_context

_MAX_VARIANT_COUNT = 20
"""A context under more system prompts than this may be constant, in a corpus of any size."""
_MAX_VARIANT_FRACTION = 0.05
"""A context is constant only if its variants exceed this fraction of a corpus's distinct rows."""


def separate_system_prompt(row: Row) -> tuple[bytes, Row]:
    """Return the words of the system messages in `row`, and the row without them."""
    words = [row[offset : offset + WORD_BYTES] for offset in range(0, len(row), WORD_BYTES)]
    system_words = [word for word in words if word[0] & SYSTEM]
    if not system_words:
        return b"", row
    remainder = b"".join(word for word in words if not word[0] & SYSTEM)
    return b"".join(system_words), bytes([remainder[0] | NEW_ROW]) + remainder[1:]


def remove_incidental_system_prompts(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without their system messages, except for the task rows."""
    separated = [separate_system_prompt(row) for row in rows]
    prompts = [(system_prompt, get_context(row)) for system_prompt, row in separated]
    task_prompts = _find_task_prompts(set(prompts))
    return [
        row if prompt in task_prompts else remainder
        for row, prompt, (_, remainder) in zip(rows, prompts, separated, strict=True)
    ]


def _find_task_prompts(prompts: set[tuple[bytes, Row]]) -> set[tuple[bytes, Row]]:
    """Select the (system prompt, context) pairs whose context is constant or empty."""
    variant_counts = Counter(context for _, context in prompts)
    max_count = max(
        min(len(variant_counts), _MAX_VARIANT_COUNT), _MAX_VARIANT_FRACTION * len(prompts)
    )
    candidates = {
        (system_prompt, context)
        for system_prompt, context in prompts
        if variant_counts[context] > max_count or not context
    }
    # A constant context that another row continues, such as "Hi", only opens a conversation.
    lengths = {len(context) for _, context in candidates if context}
    return candidates - {
        (system_prompt, context[:length])
        for system_prompt, context in prompts
        for length in lengths
        if length < len(context)
    }
