"""Finding and reading a file of word vectors: GloVe or word2vec text, or a fastText model.

Published files hold gigabytes, so only the rows of the wanted words are parsed.
"""

import codecs
import gzip
import io
import itertools
import logging
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from raydialog.data.corpora.catalogue import data_folder
from raydialog.errors import InputError
from raydialog.storage import user_path

SUFFIXES = {".txt", ".vec", ".bin", ".ftz", ".gz", ".zip"}
PUBLISHED = {
    "glove": (
        "https://huggingface.co/stanfordnlp/glove/resolve/main/glove.6B.zip",
        "glove.6B.300d.txt",
    ),
    "fasttext": (
        "https://dl.fbaipublicfiles.com/fasttext/vectors-english/wiki-news-300d-1M.vec.zip",
        "wiki-news-300d-1M.vec",
    ),
}
log = logging.getLogger(__name__)

MAX_LINE_BYTES = 1 << 20
MAGIC = struct.pack("<i", 793712314)


@dataclass(frozen=True)
class VectorFile:
    path: Path
    member: str = ""
    """The file to read inside a zip that has several."""

    def read(self, words: Sequence[str]) -> dict[str, np.ndarray]:
        name = str(self.path / self.member)
        try:
            with self._open() as file:
                is_model = file.read(len(MAGIC)) == MAGIC
                file.seek(0)
                if not is_model and ".bin" in Path(name.lower()).suffixes:
                    raise InputError(f"{name} is not a fastText model; use its text form")
                return (read_fasttext_model if is_model else read_text_vectors)(name, file, words)
        except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
            raise InputError(f"{name}: can't read these vectors: {error}") from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file: Any
            if self.path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                file = archive.open(self._member_of(archive))
            elif self.path.suffix.lower() == ".gz":
                file = gzip.open(self.path)  # noqa: SIM115
            else:
                file = io.FileIO(self.path)
            yield stack.enter_context(io.BufferedReader(file, 1 << 16))

    def _member_of(self, archive: zipfile.ZipFile) -> str:
        names = [
            entry.filename
            for entry in archive.infolist()
            if not entry.is_dir() and not Path(entry.filename).name.startswith(".")
        ]
        if self.member in names or (len(names) == 1 and not self.member):
            return self.member or names[0]
        raise InputError(
            f"{self.path} holds {', '.join(names) or 'no files'}: choose one as {self.path}/NAME"
        )


def find_vector_file(source: str) -> VectorFile | None:
    """The file that `source` means, or None if it means a Hugging Face encoder."""
    if source.lower() in PUBLISHED:
        address, member = PUBLISHED[source.lower()]
        folder = data_folder() / "vectors"
        for file in VectorFile(folder / member), VectorFile(folder / Path(address).name, member):
            if file.path.is_file():
                return file
        raise InputError(f"no {source} vectors: download {address} and put it in {folder}")
    path = user_path(source)
    if path.is_file():
        return VectorFile(path)
    for parent in path.parents:
        if parent.suffix.lower() == ".zip" and parent.is_file():
            return VectorFile(parent, path.relative_to(parent).as_posix())
    looks_local = path.suffix.lower() in SUFFIXES or path.is_absolute() or source.startswith(".")
    if looks_local and not path.is_dir():
        raise InputError(f"{source}: no such vector file")
    return None


def read_text_vectors(name: str, file: IO[bytes], words: Sequence[str]) -> dict[str, np.ndarray]:
    """The vectors of `words`, parsing no other rows' numbers.

    A word that the file has only with capitals takes the first such row, as `words` are lower case.
    """
    lines = _lines(name, file)
    if not (first := next(lines, None)):
        raise InputError(f"{name} is empty")
    fields, promised = first[1].split(), 0
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        promised, width = map(int, fields)
    else:
        width = sum(1 for _ in itertools.takewhile(_is_number, reversed(fields[1:])))
        lines = itertools.chain([first], lines)
    if width < 2:
        raise InputError(
            f"{name} line {first[0]}: expected a word and its numbers, "
            "separated by spaces, in UTF-8"
        )

    wanted, rows = set(words), 0
    exact: dict[str, np.ndarray] = {}
    recased: dict[str, np.ndarray] = {}
    for number, line in lines:
        rows += 1
        word = line.split(None, 1)[0].decode(errors="replace")
        key, found = (word, exact) if word in wanted else (word.lower(), recased)
        keep = key in wanted and key not in found
        # A row with no line end is where a broken download stops, so it is checked too.
        if keep or not line.endswith(b"\n"):
            vector = _vector(f"{name} line {number}", line, width)
            if keep and vector is not None:
                found[key] = vector
    if rows < promised:
        log.warning(
            f"{name} has {rows:,} of the {promised:,} words in its header: is it cut short?"
        )
    return recased | exact


def _lines(name: str, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    # As bytes, because some published words hold a no-break space or half a UTF-8 character.
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        if len(line) == MAX_LINE_BYTES:
            raise InputError(f"{name} line {number} is over 1 MB, so it is not a word vector")
        line = line.removeprefix(codecs.BOM_UTF8)
        if line and not line.isspace():
            yield number, line


def _vector(where: str, line: bytes, width: int) -> np.ndarray | None:
    """The numbers after the word, or None if the row is for a phrase that starts with it."""
    fields = line.split()[1:]
    if len(fields) > width and not all(map(_is_number, fields[:-width])):
        return None
    if len(fields) != width:
        raise InputError(f"{where}: expected {width} numbers, found {len(fields)}")
    try:
        vector = np.array(fields, np.float64)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    if not (np.abs(vector) < 1e15).all():
        raise InputError(f"{where}: a number is NaN, infinite or too large to square")
    return vector.astype(np.float32)


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def read_fasttext_model(name: str, file: IO[bytes], words: Sequence[str]) -> dict[str, np.ndarray]:
    """For each word, the mean of its n-grams' rows and, if it has one, its own."""
    *_, buckets, shortest, longest = _unpack(file, "<13i12x")
    entries, word_count, _, _, pruned = _unpack(file, "<3i2q")
    wanted, own_rows = {word.encode(): word for word in words}, {}
    for row in range(entries):
        entry = b"".join(iter(lambda: _unpack(file, "c")[0], b"\0"))
        _unpack(file, "<qb")
        if entry in wanted and row < word_count:
            own_rows[wanted[entry]] = [row]
    quantised, height, width = _unpack(file, "<?2q")
    if quantised or pruned > 0 or height != word_count + buckets:
        raise InputError(f"{name} is a quantised or damaged fastText model; use the full .bin")

    users = defaultdict(list)
    sizes = np.zeros(len(words), np.float32)
    for index, word in enumerate(words):
        hashes = ngram_buckets(word, shortest, longest, buckets) if buckets else ()
        for row in own_rows.get(word, []) + [word_count + bucket for bucket in hashes]:
            users[row].append(index)
            sizes[index] += 1
    sums = np.zeros((len(words), width), np.float32)
    start = file.tell()
    # The last row is always read, so that a model cut short is noticed.
    for row in sorted({*users, height - 1}):
        file.seek(start + 4 * width * row)
        vector = np.frombuffer(_unpack(file, f"{4 * width}s")[0], "<f4")
        for index in users[row]:
            sums[index] += vector
    if not np.isfinite(sums).all():
        raise InputError(f"{name}: a number is NaN or infinite")
    return {word: sums[index] / sizes[index] for index, word in enumerate(words) if sizes[index]}


def ngram_buckets(word: str, shortest: int, longest: int, buckets: int) -> Iterator[int]:
    """fastText's bucket for each n-gram of "<word>": its FNV-1a hash, taken over signed bytes."""
    marked = f"<{word}>"
    for start in range(len(marked)):
        for stop in range(start + max(shortest, 1), min(start + longest, len(marked)) + 1):
            if (start, stop) in ((0, 1), (len(marked) - 1, len(marked))):
                continue  # A mark alone is no n-gram.
            value = 2166136261
            for byte in memoryview(marked[start:stop].encode()).cast("b"):
                value = (value ^ byte) * 16777619 % 2**32
            yield value % buckets


def _unpack(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except struct.error as error:
        raise EOFError("the file is cut short") from error
