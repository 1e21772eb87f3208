"""Finding what `data.path` names, and downloading the published corpora with a hash check."""

import hashlib
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from raydialog.config.data import HUB_PREFIX, NAMED_CORPORA, ColumnSettings, DataSettings, is_local
from raydialog.data.corpora.dealornodeal import dealornodeal_source
from raydialog.data.corpora.published import frames_source, multiwoz_source
from raydialog.data.corpora.synthetic import TOYS, demo_source, toy_source
from raydialog.data.readers.records import reading
from raydialog.data.readers.sources import Source, holds_splits, hub_source, own_source
from raydialog.errors import InputError
from raydialog.storage import cache_folder, user_path

log = logging.getLogger(__name__)

FRAMES_PAGE = "https://www.microsoft.com/en-us/research/project/frames-dataset/download/"
_GITHUB = "https://raw.githubusercontent.com"
_CAMBRIDGE = "https://www.repository.cam.ac.uk/bitstream/handle/1810"
_MULTIWOZ_22 = (
    f"{_GITHUB}/budzianowski/multiwoz/01e689362833ce33427a771a21cefe253e8f5886/data/MultiWOZ_2.2"
)
_NEGOTIATOR = (
    f"{_GITHUB}/facebookresearch/end-to-end-negotiator/bbb93bbf00f69fced75d5c0d22e855bda07c9b78"
    "/src/data/negotiate"
)

_MULTIWOZ = ("multiwoz-2.0", "multiwoz-2.1", "multiwoz-2.2", "multiwoz-text", "multiwoz")


@dataclass(frozen=True)
class Remote:
    url: str
    sha256: str | None = None
    git_blob: str | None = None
    """Its hash in its repository, for a file whose SHA-256 is not known."""


@dataclass(frozen=True)
class Download:
    files: Mapping[str, Remote]
    """The files to fetch, by their path in the corpus's folder."""
    terms: str = ""
    """What the user must accept first."""


def _shards() -> dict[str, Remote]:
    lines = Path(__file__).with_name("multiwoz-2.2.sha256").read_text().splitlines()
    return {name: Remote(f"{_MULTIWOZ_22}/{name}", sha) for name, sha in map(str.split, lines)}


DOWNLOADS = {
    "frames": Download(
        {
            "frames.zip": Remote(
                f"{_GITHUB}/thu-coai/ConvLab-2/b014b81fcb1ff74f54681917eee39c14c87af3e5"
                "/data/unified_datasets/frames/original_data.zip",
                "5dedb6bd1f7ec6fd2c77a1578d349ff88df1e38d46bed897414ea2a229d84e07",
            )
        },
        terms="Frames (El Asri et al. 2017, Maluuba) is licensed for your own non-commercial "
        "research only, and you may not redistribute it.\n"
        f"The full terms are at {FRAMES_PAGE} and in the archive's LICENSE.pdf.\n"
        "The download is the copy in the ConvLab-2 repository.",
    ),
    "multiwoz-2.0": Download(
        {
            "MULTIWOZ2.zip": Remote(
                f"{_CAMBRIDGE}/280608/MULTIWOZ2.zip?sequence=3&isAllowed=y",
                "6b7c01952f8d0dfa4ac7109c1370e9c6e013ab704bc2f1d63c60bdab070c8506",
            )
        }
    ),
    "multiwoz-2.1": Download(
        {
            "MULTIWOZ2.1.zip": Remote(
                f"{_CAMBRIDGE}/294507/MULTIWOZ2.1.zip?sequence=1&isAllowed=y",
                "d377a176f5ec82dc9f6a97e4653d4eddc6cad917704c1aaaa5a8ee3e79f63a8e",
            )
        }
    ),
    "multiwoz-2.2": Download(_shards()),
    "dealornodeal": Download(
        {
            "train.txt": Remote(
                f"{_NEGOTIATOR}/train.txt", git_blob="89ecc60b116d94e370b5acbbdb4c6de2fd0f7544"
            ),
            "val.txt": Remote(
                f"{_NEGOTIATOR}/val.txt",
                "5ad7df00b8bc4b1fff565cb4dc38b23afc7874c496b0ed2e1c58c232326ff996",
            ),
            "test.txt": Remote(
                f"{_NEGOTIATOR}/test.txt",
                "37be3150bf656195b61a7547b45cf307acce929f2a8140036890a561c3597c83",
            ),
        },
        terms="Deal or No Deal (Lewis et al. 2017, Facebook) is licensed under CC BY-NC 4.0, for "
        "non-commercial use only.\nThe download is from facebookresearch/end-to-end-negotiator.",
    ),
}


def data_folder() -> Path:
    """The folder that holds a folder for each named corpus."""
    return user_path(os.environ.get("RAYDIALOG_DATA") or cache_folder() / "data").absolute()


def download_named(name: str) -> tuple[str, Download]:
    """A corpus's full name and download. Plain `multiwoz` is the release that the paper used."""
    name = "multiwoz-2.0" if name.lower() == "multiwoz" else name.lower()
    if name not in DOWNLOADS:
        raise InputError(f"can't fetch {name!r}; choose from multiwoz, {', '.join(DOWNLOADS)}")
    return name, DOWNLOADS[name]


def fetch(name: str, accept_licence: bool = False) -> Path:
    """Download each of a corpus's files that is missing or damaged, and give its folder."""
    name, download = download_named(name)
    if download.terms and not accept_licence:
        raise InputError(f"if you accept the terms, run: raydialog fetch {name} --accept-licence")
    folder = data_folder() / name
    # A new folder gets its name only when whole, so part of a corpus is never trained on.
    partial = folder.with_name(f".{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            target = folder if folder.is_dir() and any(folder.iterdir()) else partial
            for file, remote in download.files.items():
                _retrieve(remote, target / file)
            target.replace(folder)
    except OSError as error:
        raise InputError(
            f"can't write to {folder} ({error.strerror}); set RAYDIALOG_DATA to another folder"
        ) from None
    return folder


def _git_blob(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _retrieve(remote: Remote, path: Path) -> None:
    import pooch
    import requests

    log.info("Fetching %s", remote.url)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)

    def download(url: str, partial: str, *others: Any) -> None:
        downloader(url, partial, *others)
        if remote.git_blob and _git_blob(Path(partial)) != remote.git_blob:
            raise ValueError

    try:
        if remote.git_blob and path.exists() and _git_blob(path) != remote.git_blob:
            download(remote.url, str(fresh := path.with_name(f".{path.name}.partial")), None)
            fresh.replace(path)
        pooch.retrieve(remote.url, remote.sha256, path.name, path.parent, downloader=download)
    except requests.RequestException as error:
        status = error.response.status_code if error.response is not None else type(error).__name__
        raise InputError(
            f"couldn't download {remote.url} ({status}); try again, or see docs/data.md "
            f"for putting the corpus in {data_folder()} by hand"
        ) from None
    except ValueError:
        raise InputError(f"{remote.url} doesn't have the expected hash, and wasn't kept") from None


def find_source(settings: DataSettings) -> Source:
    if is_local(path := settings.path):
        return _local(path, settings.columns)
    if path.startswith(HUB_PREFIX):
        return hub_source(path, settings.columns)
    if path == "demo":
        return demo_source()
    if path in TOYS:
        return toy_source(path)
    if path == "dealornodeal":
        return dealornodeal_source(data_folder() / path)
    if path == "twitter":
        return _twitter()
    return _frames() if path == "frames" else _multiwoz(path)


def _local(name: str, columns: ColumnSettings) -> Source:
    path = user_path(name).absolute()
    with reading(path):
        if not name or not path.exists():
            raise InputError(
                f"{name}: no such file or folder; the named corpora are "
                f"{', '.join(NAMED_CORPORA)}, and a hub data set is {HUB_PREFIX}OWNER/NAME"
            )
        return _at(name, path, columns)


def _at(name: str, path: Path, columns: ColumnSettings) -> Source:
    if holds_splits(path):  # A published corpus that lies among them is not what was meant.
        return own_source(name, path, columns)
    published = frames_source(name, path) or multiwoz_source(name, path)
    return published or own_source(name, path, columns)


def _frames() -> Source:
    folder = data_folder() / "frames"
    if source := frames_source("frames", folder):
        return source
    raise InputError(
        f"Frames is not in {folder}: put its zip or frames.json there, from {FRAMES_PAGE}, "
        "or run `raydialog fetch frames --accept-licence`"
    )


def _twitter() -> Source:
    file = data_folder() / "twitter" / "conversations.txt"
    if file.is_file():
        return own_source("twitter", file, ColumnSettings())
    raise InputError(
        f"no tweets come with raydialog: set data.path to your conversations, or put them in {file}"
    )


def _multiwoz(name: str) -> Source:
    folders = [data_folder() / n for n in (_MULTIWOZ if name == "multiwoz" else [name])]
    present = [folder for folder in folders if folder.is_dir() and any(folder.iterdir())]
    folder = present[0] if present else fetch(name)
    if name == "multiwoz":
        log.info("MultiWOZ: using %s", folder)
    zipped = (multiwoz_source(name, archive) for archive in sorted(folder.glob("*.zip")))
    source = next(filter(None, zipped), None) or _at(name, folder, ColumnSettings())
    return replace(source, name=folder.name)
