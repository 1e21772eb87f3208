"""Lower-cased words, which metrics and rewards count whatever the policy's tokens are."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import regex

# Scripts written without spaces get one token for each character, with its marks.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER = rf"[\w--{_UNSPACED}]"
_ENDING = r"(?:n't|'(?:s|m|d|re|ve|ll))"
_CLITIC = rf"{_ENDING}(?={_ENDING}*(?!{_LETTER}))"
_JOINER = r"(?:[-']|(?<=\d)[.,:](?=\d))"  # check-in, o'clock, 3.5, 10:30
_WORD = rf"{_LETTER}(?:(?!{_CLITIC}){_JOINER}?(?!{_CLITIC}){_LETTER})*"
_FLAG = r"\p{Regional_Indicator}{2}"
_SYMBOL = r".(?:[\p{M}\p{Emoji_Modifier}]|\u200d\p{Extended_Pictographic})*"
_TOKEN = regex.compile(rf"{_CLITIC}|{_WORD}|{_FLAG}|\.\.\.|{_SYMBOL}", regex.VERSION1)

_WIDE = rf"{_UNSPACED}|[\u3000-\u303f！？，：；（）]"
_NO_SPACE_BEFORE = regex.compile(rf"{_ENDING}$|[.,!?;:%/…،؟।\p{{Pe}}\p{{Pf}}]|{_WIDE}")
_NO_SPACE_AFTER = regex.compile(rf"[/#@¿¡\p{{Sc}}\p{{Ps}}\p{{Pi}}]|{_WIDE}")


def words(text: str) -> list[str]:
    """ "Isn't it $3.50?" gives is, n't, it, $, 3.50 and ?."""
    return [word for chunk in text.split() for word in _split(chunk)]


def join_words(words: Iterable[str]) -> str:
    """Text for reading, which splits into the same words again."""
    chunks: list[list[str]] = []
    attached = quoting = False
    for word in words:
        before, after = _attaches(word)
        if word == '"':
            before, after, quoting = quoting, not quoting, not quoting
        if chunks and (attached or before):
            chunks[-1].append(word)
        else:
            chunks.append([word])
        attached = after
    return " ".join([_glued(chunk) for chunk in chunks])


@lru_cache(maxsize=1 << 16)
def _split(chunk: str) -> list[str]:
    return _TOKEN.findall(unicodedata.normalize("NFC", chunk.lower()).replace("’", "'"))


@lru_cache(maxsize=1 << 16)
def _attaches(word: str) -> tuple[bool, bool]:
    return bool(_NO_SPACE_BEFORE.match(word)), bool(_NO_SPACE_AFTER.match(word))


def _glued(chunk: list[str]) -> str:
    """Join words without spaces, unless that would make other words, as in `. . .`."""
    text = "".join(chunk)
    return text if len(chunk) == 1 or _split(text) == chunk else " ".join(chunk)
