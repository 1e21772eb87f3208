"""The one reader of files of rows: JSON Lines, JSON, CSV, TSV and Parquet, plain or gzipped."""

import ast
import csv
import gzip
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from raydialog.data.example import Message
from raydialog.data.readers.columns import HEADINGS
from raydialog.data.readers.limits import check_file
from raydialog.data.readers.turns import as_messages, as_text
from raydialog.errors import InputError
from raydialog.storage import user_path

ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_ITEM_END = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|})(?P<gap>\s+(?=['"{]))?""")


class Cell(str):
    """Text from a CSV or TSV file, where a list can only be written out as text."""


@dataclass(frozen=True)
class Record:
    """One row. Each getter takes the names that a field may have, and uses the first it finds."""

    fields: Mapping[str, Any]
    """The row's values, by lower-cased name."""
    where: str
    row: Mapping[str, Any]
    """The same values, by their names as they were written."""

    @classmethod
    def of(cls, row: Any, where: str) -> "Record":
        if not isinstance(row, Mapping):
            raise InputError(f"{where}: expected an object with named fields, not {row!r:.60}")
        fields = {str(name).strip().lower(): value for name, value in row.items()}
        if len(fields) < len(row):
            raise InputError(f"{where}: two fields have the same name: {list(row)!r:.200}")
        return cls(fields, where, row)

    def without(self, name: str) -> "Record":
        kept = {key: value for key, value in self.row.items() if key.strip().lower() != name}
        return Record.of(kept, self.where)

    def has(self, *names: str) -> bool:
        return any(name.lower() in self.fields for name in names)

    def text(self, *names: str) -> str:
        """The text as written; empty for an empty cell or null."""
        with self.field(*names) as value:
            return str(as_text(value))

    def turns(self, *names: str) -> list[Message]:
        """A context, given as a string or a list of turns."""
        with self.field(*names) as value:
            value = listed(value)
            return as_messages(value if isinstance(value, list) else as_text(value))

    def number(self, *names: str) -> float:
        with self.field(*names) as value:
            with suppress(TypeError, ValueError, OverflowError):
                if not isinstance(value, bool) and math.isfinite(float(value)):
                    return float(value)
            raise InputError(f"expected a number such as 3.5, not {value!r:.60}")

    @contextmanager
    def field(self, *names: str) -> Iterator[Any]:
        """A field's value. An InputError raised while it is in use gains the row and the key."""
        present = [name.lower() for name in names if self.has(name)]
        if not present:
            wanted = " or ".join(map(repr, names))
            raise InputError(f"{self.where}: no {wanted} among {list(self.fields)!r:.200}")
        name = next((name for name in present if self.fields[name] is not None), present[0])
        try:
            yield self.fields[name]
        except InputError as error:
            raise InputError(f"{self.where}, {name!r}: {error}") from None


def listed(value: Any) -> Any:
    """The list of turns in a cell, written as JSON or as pandas does; anything else unchanged."""
    if isinstance(value, Cell) and value.lstrip().startswith(('["', "['", "[{", "[[", "[]")):
        text = value.strip()
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), long_numbers():
                if isinstance(turns := parse(text), list):
                    return turns
    return value


def _python_list(text: str) -> Any:
    # NumPy prints no commas, and Python would read the neighbouring strings as one.
    turns = ast.literal_eval(_ITEM_END.sub(lambda end: end[0] + "," * bool(end["gap"]), text))
    repr(turns)  # Python reads a hexadecimal number of any length, and fails only on printing it.
    return turns


@contextmanager
def long_numbers(prefix: str = "") -> Iterator[None]:
    """Turns Python's refusal to convert an integer of thousands of digits into one line."""
    try:
        yield
    except (ValueError, SyntaxError) as error:
        if "integer string conversion" not in str(error):  # It has no exception of its own.
            raise
        raise InputError(f"{prefix}a number has thousands of digits; put it in quotes") from None


def read_records(
    path: str | os.PathLike[str], headings: Sequence[str] = HEADINGS
) -> Iterator[Record]:
    """The rows of a file, by its extension; JSON Lines if that says nothing.

    A table's header is its first line that names one of the `headings`, or else its first line.
    """
    path, table = user_path(path), partial(_table, headings=headings)
    readers: dict[str, Callable[[Path], Iterator[Record]]]
    readers = {".json": _json, ".csv": table, ".tsv": table, ".parquet": _parquet}
    with reading(path):
        yield from readers.get(format_of(path), _json_lines)(path)


def format_of(path: Path) -> str:
    """The lower-cased extension, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> IO[str]:
    check_file(path)
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the ways in which reading a file can fail into one line that names it."""
    try:
        with long_numbers(f"{path}: "):
            yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: truncated or damaged ({error})") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply to read") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or str(error).splitlines()[0]}") from None


def _json_lines(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                where = f"{path}, line {number}"
                try:
                    with long_numbers(f"{where}: "):
                        row = json.loads(line.strip())
                except json.JSONDecodeError as error:
                    problem = f"{error.msg}: column {error.colno}"
                    if line.startswith("["):
                        problem = "a file that holds one JSON list must be named .json"
                    raise InputError(f"{where}: not one whole JSON object ({problem})") from None
                yield Record.of(row, where)


def _json(path: Path) -> Iterator[Record]:
    try:
        with open_text(path) as file:
            rows = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    else:
        if isinstance(rows, dict) and isinstance(rows.get("data"), list):
            rows = rows["data"]
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield Record.of(row, f"{path}, row {number}")
        return
    yield from _json_lines(path)  # `datasets` and pandas write JSON Lines under this extension.


def _table(path: Path, headings: Sequence[str]) -> Iterator[Record]:
    header: list[str] = []
    for where, cells in _table_rows(path, headings):
        if not header:
            written = [cell.strip() for cell in cells]
            header = [name.lower() for name in written]
            while not header[-1]:
                header.pop()
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"{where}: two columns are named {twice[0]!r:.60}")
        elif len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{where}: {len(cells)} cells under the header {header!r:.100}; "
                "each row needs a cell for every column, and quotes around text with a separator"
            )
        elif [cell.strip().lower() for cell in cells[: len(header)]] != header:  # Joined files.
            yield Record.of({n: Cell(c) for n, c in zip(written, cells, strict=False) if n}, where)


def _table_rows(path: Path, headings: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Where each row that isn't empty starts, and its cells."""
    csv.field_size_limit(2**31 - 1)
    heading = "|".join(map(re.escape, headings))
    header = re.compile(rf'(?i)(^|[,;\t|])[ "]*({heading})[ "]*([,;\t|]|$)')
    with open_text(path) as file:
        head = list(islice(file, 50))
        named = (place for place, text in enumerate(head) if header.search(text))
        filled = (place for place, text in enumerate(head) if text.strip())
        above = next(chain(named, filled), 0)
        head = head[above:] or [""]
        separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
        separator = max(separators, key=head[0].count)
        rows = csv.reader(
            chain(head, file), delimiter=separator, strict=True, skipinitialspace=True
        )
        line = above + 1
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells):
                    yield f"{path}, line {line}", cells
                line = above + rows.line_num + 1
        except csv.Error:
            raise InputError(
                f"{path}, line {line}: a cell starts with a quote and doesn't end with one; "
                "put such text in quotes and double the quotes inside it"
            ) from None


def _parquet(path: Path) -> Iterator[Record]:
    from raydialog.data.readers.parquet import parquet_rows

    for number, row in enumerate(parquet_rows(path), 1):
        yield Record.of(row, f"{path}, row {number}")
