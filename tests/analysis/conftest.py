import hashlib

import numpy as np
import pytest

from benchmarks.report import simulate, write_simulated
from raydialog.analysis.report.page import write_report
from raydialog.analysis.results import Manifest, TrialRecord, write_sweep
from raydialog.analysis.verdict import analyse
from raydialog.config.data import DataSettings
from raydialog.config.policies import RecurrentSettings
from raydialog.evaluation.conversations import BLOCKS
from raydialog.evaluation.metrics import CHECK, DIRECTIONS
from raydialog.policies.model_folder import Card, ModelFolder
from raydialog.storage import Location
from raydialog.training.trial_folder import write_test_scores

CONVERSATION_COUNT = 24
RECORD_KEYS = "status", "error", "select", "has_ungrouped_rows", "reward_drift"


@pytest.fixture
def sweep_of(tmp_path):
    """Writes a sweep from {α: [a trial per seed]}.

    A trial is its NLL, or a dict of columns (a value, or a list by epoch) with perhaps a `status`.
    On every test conversation it scores what it did on validation, or what it has under `test`:
    a value, or a list by conversation. `start_test` is the same for the model of its first row.
    """

    def write(by_alpha, name="sweep", **manifest):
        out, records, rows = Location.of(tmp_path / name), [], []
        for alpha, trials in by_alpha.items():
            for seed, trial in enumerate(trials):
                columns = dict(trial) if isinstance(trial, dict) else {"nll": trial}
                values, test = {"seed": seed, "loss.alpha": alpha}, columns.pop("test", {})
                state = {key: columns.pop(key) for key in RECORD_KEYS if key in columns}
                start_test = columns.pop("start_test", None)
                record = {"name": f"a{alpha}-s{seed}", "values": values, "status": "finished"}
                records.append(TrialRecord(**record | state))
                own = _rows({"trial": record["name"], **values}, columns)
                _save(out / record["name"], own, test, start_test)
                rows += own
        about = {"name": name, "corpus": "invented", "searched": ["seed", "loss.alpha"]}
        write_sweep(out, Manifest(**about | manifest, trials=records), rows)
        return out

    return write


def _rows(identity, columns):
    lists = [value if isinstance(value, list) else [value] for value in columns.values()]
    rows = [
        {**identity, "epoch": epoch, "step": 10 * epoch, "collapsed": False}
        | dict(zip(columns, row, strict=True))
        for epoch, row in enumerate(zip(*lists, strict=True), 1)
    ]
    best = min((row for row in rows if not row["collapsed"]), key=lambda r: r["nll"], default=None)
    folders = ["model" if row is best else "last" if row is rows[-1] else None for row in rows]
    return [row | {"best": row is best, "folder": f} for row, f in zip(rows, folders, strict=True)]


def _save(trial, rows, test, start_test):
    tables = {}
    for row in filter(lambda row: row["folder"], rows):
        content = f"{trial} {row['step']}".encode()
        row["weights"] = hashlib.sha256(content).hexdigest()[:16]
        shape = {"policy": RecurrentSettings(), "data": DataSettings(), "synthetic": True}
        card = Card(**shape, weights=row["weights"])
        model = ModelFolder(trial, card, {"model.safetensors": content}, (), row["weights"])
        model.write(trial / row["folder"])
        tables[row["weights"]] = _build_table(row, test)
    if start_test is not None:
        tables[rows[0].setdefault("weights", "start")] = _build_table(rows[0], start_test)
    write_test_scores(trial, tables)


def _build_table(row, test):
    count = max(
        [np.size(value) for value in test.values() if np.ndim(value)] or [CONVERSATION_COUNT]
    )
    indices, ones = np.arange(count), np.ones(count, int)
    keys = {"conversation": indices, "block": indices % BLOCKS, "pairs": ones, "tokens": ones}
    scores = {name: row[name] for name in row if name in DIRECTIONS or name.startswith(CHECK)}
    return keys | {name: np.asarray(value, float) * ones for name, value in (scores | test).items()}


@pytest.fixture
def simulated(tmp_path):
    """Writes a sweep of noisy curves over a grid, in which `gain` lowers a setting's NLL."""

    def write(grid, gain, settings=None, rng=None):
        manifest, rows = simulate(grid, gain, epochs=2, rng=rng)
        manifest.settings |= settings or {}
        write_simulated(out := Location.of(tmp_path / "simulated"), manifest, rows)
        return out

    return write


def report_on(outs, to=None):
    return write_report(analyse(outs), to)
