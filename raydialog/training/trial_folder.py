"""The files in a trial's folder: saved models, replies, test scores and TensorBoard events."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raydialog.errors import InputError
from raydialog.evaluation.conversations import Columns
from raydialog.policies.model_folder import ModelFolder
from raydialog.storage import Location, read_parquet, write_parquet

Row = dict[str, Any]
"""The results of one evaluation."""
CHOSEN, LAST, KEPT = "model", "last", "kept"
CHECKPOINTS, PLAYED, EVENTS = "checkpoints", "played", "events.out.tfevents."
RESPONSES = "responses.jsonl"
RESPONSES_BEFORE = "responses-before.jsonl"
"""From the last evaluation before any policy gradient."""
TEST_SCORES = "conversations.parquet"


def whole_model(folder: Location) -> ModelFolder | None:
    """Read a model's folder, or give None if it is missing or damaged."""
    try:
        return ModelFolder.read(folder)
    except InputError:
        return None


def played_file(trial: Location, step: int) -> Location:
    """Where a few of the conversations of an evaluation with a partner are kept."""
    return trial / PLAYED / f"step-{step}.json"


def cannot_go_on(trial: Location) -> InputError:
    return InputError(
        f"{trial} has trained models but no whole checkpoint, so it can't go on; restore the "
        f"checkpoints, or give another --out and train.start_from={trial / CHOSEN}"
    )


def write_test_scores(trial: Location, scores: Mapping[str, Columns]) -> None:
    """Write each model's test scores. `scores` are by the fingerprint of its weights."""
    tables = [
        pa.table({"weights": [weights] * len(table["pairs"]), **table})
        for weights, table in scores.items()
    ]
    empty = pa.table({"weights": pa.array([], pa.string())})
    write_parquet(
        trial / TEST_SCORES, pa.concat_tables(tables or [empty], promote_options="default")
    )


def read_test_scores(trial: Location) -> dict[str, Columns] | None:
    """Each model's test scores: None if they are lost, and empty if no test pair is held out."""
    try:
        table = read_parquet(trial / TEST_SCORES)
        columns = {name: table[name].to_numpy() for name in table.column_names}
        weights = columns.pop("weights")
    except InputError, KeyError:
        return None
    return {
        str(name): {key: values[weights == name] for key, values in columns.items()}
        for name in np.unique(weights)
    }


def events_file(trial: Location, step: int) -> Location:
    """An evaluation's file for TensorBoard. It has its own, which a repeat would replace."""
    return trial / f"{EVENTS}{step:010}"


def write_events(file: Location, events: Iterable[tuple[int, float, Row]]) -> None:
    """Write rows' numbers for TensorBoard. Each row comes after its step and its training time."""
    from tensorboardX.proto import event_pb2  # It imports torch, unlike the driver.
    from tensorboardX.record_writer import RecordWriter

    with tempfile.TemporaryDirectory() as scratch:
        writer = RecordWriter(path := f"{scratch}/events")
        for step, seconds, row in events:
            event = event_pb2.Event(wall_time=seconds, step=step)
            for name, value in row.items():
                if type(value) in (int, float):
                    event.summary.value.add(tag=name, simple_value=value)
            writer.write(event.SerializeToString())
        writer.close()
        file.write(Path(path).read_bytes())
