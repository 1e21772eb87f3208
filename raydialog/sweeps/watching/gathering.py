"""Gathering the trials' files of steps into the sweep's `steps.parquet` and `rollouts.jsonl`.

A sweep may have millions of steps, so they pass through a temporary folder, a piece at a time.
"""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydialog.analysis.results import STEPS
from raydialog.errors import InputError
from raydialog.storage import Location, read_parquet
from raydialog.sweeps.watching.stalls import EVIDENCE
from raydialog.training.step_log import SAMPLES, step_files
from raydialog.training.step_metrics import StepRow

log = logging.getLogger(__name__)

ROLLOUTS = "rollouts.jsonl"
PIECE_ROWS = 1 << 14
_READERS = 8  # An object store answers slowly, but to many at once.
_KEYS = pa.schema({"trial": pa.string(), "step": pa.int64()})
_FIRST = (*_KEYS.names, "reward", "reward_std", "frac_reward_zero_std", "kl", "entropy")
_LAST = ("grad_norm", "learning_rate", "seconds")


def gather_steps(out: Location, trials: Sequence[str]) -> dict[str, list[StepRow]]:
    """Write both files. Gives each trial's least and greatest `EVIDENCE`, if it has rewards."""
    extremes: dict[str, list[StepRow]] = {}
    schema, pieces = _KEYS, list[Path]()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with (scratch / ROLLOUTS).open("wb") as rollouts:
            for table in _in_pieces(_tables(out, trials)):
                if SAMPLES in table.column_names:
                    rollouts.writelines(_rollout_lines(table))
                    table = table.drop_columns(SAMPLES)
                for row in _extremes(table):
                    extremes.setdefault(row["trial"], []).append(row)
                schema = pa.unify_schemas([schema, table.schema])
                pieces.append(scratch / str(len(pieces)))
                pq.write_table(table, pieces[-1], use_dictionary=False, compression="none")
        # Only now are all the columns known.
        empty = pa.schema(sorted(schema, key=lambda column: _place(column.name))).empty_table()
        with pq.ParquetWriter(scratch / STEPS, empty.schema, use_dictionary=["trial"]) as writer:
            for piece in pieces:
                writer.write_table(_joined([empty, pq.ParquetFile(piece).read(use_threads=False)]))
        for name in (STEPS, ROLLOUTS):
            Location.of(scratch / name).copy_to(out / name)
    return extremes


def read_steps(file: Location) -> pa.Table | None:
    """One of a trial's files of steps, unless it is damaged or a resumed trial has deleted it."""
    try:
        return read_parquet(file)
    except InputError as error:
        if file.exists():
            log.warning("%s, so its steps are left out", error)
        return None


def _tables(out: Location, trials: Sequence[str]) -> Iterator[pa.Table]:
    with ThreadPoolExecutor(1 if out.is_local else _READERS) as pool:
        listed = pool.map(lambda trial: list(step_files(out / trial)), trials)
        files = [(t, file) for t, own in zip(trials, listed, strict=True) for _, file in own]
        for start in range(0, len(files), _READERS):
            names, batch = zip(*files[start : start + _READERS], strict=True)
            for trial, table in zip(names, pool.map(read_steps, batch), strict=True):
                if table is not None:
                    yield table.add_column(0, "trial", pa.repeat(trial, len(table)))


def _in_pieces(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting, rows = [], 0
    for table in tables:
        waiting.append(table)
        if (rows := rows + len(table)) >= PIECE_ROWS:
            yield _joined(waiting)
            waiting, rows = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def _place(column: str) -> tuple[int, str]:
    kind = column.partition("/")[0]
    order = (*_FIRST, "", *_LAST)
    return order.index(kind if kind in order else ""), column


def _rollout_lines(table: pa.Table) -> Iterator[bytes]:
    for row in table.select([*_KEYS.names, SAMPLES]).drop_null().to_pylist():
        for sample in json.loads(row.pop(SAMPLES)):
            line = json.dumps(row | sample, ensure_ascii=False)
            yield f"{line}\n".encode(errors="backslashreplace")


def _extremes(table: pa.Table) -> Iterator[StepRow]:
    if "reward" not in table.column_names:
        return
    metrics = [name for name in EVIDENCE if name in table.column_names]
    rewarded = table.select(["trial", *metrics]).filter(table["reward"].is_valid())
    for trial in pc.unique(rewarded["trial"]):
        own = rewarded.filter(pc.equal(rewarded["trial"], trial))
        ends = {name: pc.min_max(own[name]).as_py() for name in metrics}
        for end in ("min", "max"):
            yield {"trial": trial.as_py()} | {name: ends[name][end] for name in metrics}
