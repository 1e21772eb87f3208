"""Folders that may be local or remote, and the user's cache."""

import os
import posixpath
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from raydialog.errors import InputError

_PIECE = 1 << 24


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as the user wrote it, with `~` replaced by the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(f"{path} names a home folder that doesn't exist") from None


def portable_name(name: str) -> str:
    """Make a model's folder absolute, as actors run elsewhere. A hub name stays as it is."""
    folder = user_path(name)
    return str(folder.resolve()) if os.path.isdir(folder) else name  # noqa: PTH112 (never raises)


def cache_folder() -> Path:
    """Where tokenised corpora and word vectors are kept. All of it can be rebuilt."""
    return Path(os.environ.get("RAYDIALOG_CACHE") or platformdirs.user_cache_dir("raydialog"))


def reason(error: OSError) -> str:
    """An error's reason in one line, without the number and path that Python and Arrow add."""
    return os.strerror(error.errno) if error.errno else str(error).partition("\n")[0]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write in place of `path`, which then appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Location:
    """A file or folder on this machine's disk or in an object store."""

    filesystem: fs.FileSystem
    path: str
    uri: str

    @classmethod
    def of(cls, where: "str | os.PathLike[str] | Location") -> "Location":
        """Locate a URI, or a path, which is made absolute because Ray changes directory."""
        if isinstance(where, Location):
            return where
        where = os.fspath(where)
        if "://" not in where:
            path = user_path(where).resolve().as_posix()
            if re.search("[\ud800-\udfff]", path):  # How Python holds bytes that are not UTF-8.
                raise InputError(f"{where} can't be used as a path: it is not UTF-8")
            return cls(fs.LocalFileSystem(), path, path)
        if "@" in where.partition("://")[2].partition("/")[0]:
            raise InputError("a URI is shown in logs and reports: put its keys in the environment")
        try:
            filesystem, path = fs.FileSystem.from_uri(where)
        except (ValueError, OSError) as error:
            raise InputError(f"{where}: {error}") from error
        return cls(filesystem, path.rstrip("/"), where)

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        base, mark, query = (self.uri, "", "") if self.is_local else self.uri.partition("?")
        uri = posixpath.join(base, name) + mark + query
        return Location(self.filesystem, posixpath.join(self.path, name), uri)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound

    def names(self) -> list[str]:
        """What this folder holds, sorted; nothing if it doesn't exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return sorted(entry.base_name for entry in self.filesystem.get_file_info(selector))

    def read(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def pieces(self) -> Iterator[bytes]:
        """The file's content, for one that is too large to hold."""
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            yield from iter(lambda: stream.read(_PIECE), b"")

    def write(self, content: bytes) -> None:
        """Write the whole file or, on any failure, leave what was there."""
        if self.is_local:
            self._write_local([content])
        else:
            self._upload(pa.py_buffer(content))

    def copy_to(self, other: "Location") -> None:
        """Replace `other` with this whole file or, on any failure, leave what was there."""
        if other.is_local:
            other._write_local(self.pieces())
        elif self.is_local:
            with pa.memory_map(self.path) as file:
                other._upload(file.read_buffer())
        else:  # A download can fail halfway, so it ends before the upload starts.
            with self.scratch() as directory:
                self.copy_to(local_copy := Location.of(directory / self.name))
                local_copy.copy_to(other)

    def _write_local(self, chunks: Iterable[bytes]) -> None:
        with replacing(Path(self.path)) as partial, partial.open("wb") as file:
            file.writelines(chunks)

    def _upload(self, content: pa.Buffer) -> None:
        """Upload `content` so that no Python exception can occur while the stream is open.

        pyarrow can't abort an upload: closing the stream commits what was written. A temporary key
        is no alternative, as `move` copies in one request, which S3 limits to 5 GB.
        """

        def write_stream() -> None:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

        if threading.current_thread() is threading.main_thread():  # Where Ctrl-C is raised.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(write_stream).result()
        else:
            write_stream()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A local folder for the while. It is in this one if it can be: /tmp is often small."""
        within = Path(self.path) if self.is_local else Path(tempfile.gettempdir())
        (folder := within / f".scratch.{uuid.uuid4().hex[:8]}.partial").mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def clear_partial_files(self) -> None:
        """Remove, here and below, what writers that were killed left. None may be running."""
        for file in list(Path(self.path).rglob(".*.partial")) if self.is_local else ():
            if re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", file.name):
                if file.is_file():
                    file.unlink(missing_ok=True)
                elif file.name.startswith(".scratch."):
                    shutil.rmtree(file, ignore_errors=True)

    def delete(self) -> None:
        """Remove this file or folder, if it is there."""
        with suppress(FileNotFoundError):
            if self.filesystem.get_file_info(self.path).type == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)


def write_parquet(file: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    file.write(sink.getvalue().to_pybytes())


def read_parquet(file: Location) -> pa.Table:
    """Read a Parquet file, dropping the metadata that would tell pandas what to build."""
    try:
        return pq.ParquetFile(pa.BufferReader(file.read())).read().replace_schema_metadata()
    except (OSError, pa.ArrowException) as error:
        problem = "is damaged or unreadable" if file.exists() else "is missing"
        raise InputError(f"{file} {problem}") from error
