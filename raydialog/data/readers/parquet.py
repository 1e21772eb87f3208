"""The rows of a Parquet file, which is measured before any of it is expanded."""

import gzip
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as compute
from pyarrow.parquet import ParquetFile

from raydialog.data.readers.limits import check_file, check_size
from raydialog.errors import InputError


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    check_file(path)
    stored = path.stat().st_size
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            for unpacked in accumulate(_sizes(file)):
                check_size(path, stored, unpacked)
            for batch in ParquetFile(file).iter_batches(4096):
                yield from batch.to_pylist()
        except ValueError:
            raise InputError(f"{path}: truncated, or not a Parquet file") from None


def _sizes(file: Any) -> Iterator[int]:
    """Sizes in bytes that add up to the file's content, each known before that part is read."""
    metadata = ParquetFile(file).metadata
    for group in range(metadata.num_row_groups):
        columns = [metadata.row_group(group).column(n) for n in range(metadata.num_columns)]
        # A run of equal values takes next to no room in the file, but each is a Python object.
        yield sum(column.total_uncompressed_size + 8 * column.num_values for column in columns)
        # Those sizes leave out text that repeats an earlier value, or an entry of a dictionary.
        delta = [c.path_in_schema for c in columns if "DELTA" in "".join(c.encodings)]
        coded = [c.path_in_schema for c in columns if c.has_dictionary_page]
        coded = [name for name in coded if name not in delta]
        reader = ParquetFile(file, metadata=metadata, read_dictionary=coded)
        table = reader.read_row_group(group, coded)
        yield sum(_repeated(chunk) for column in table.columns for chunk in column.chunks)
        if delta:
            yield from (batch.nbytes for batch in reader.iter_batches(16, [group], delta))


def _repeated(array: pa.Array) -> int:
    """The bytes that the dictionary-coded texts in an array take when they are written out."""
    if isinstance(array, pa.StructArray):
        return sum(map(_repeated, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _repeated(array.values)
    if isinstance(array, pa.DictionaryArray):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return 0
