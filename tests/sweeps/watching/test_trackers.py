"""Trackers, through their real clients: W&B offline, and MLflow and trackio in local databases."""

import gzip
import json
import os
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import raydialog
from raydialog.sweeps.watching import feed
from raydialog.sweeps.watching.trackers import (
    RunInfo,
    TrackioRun,
    offline_history,
    quiet_environment,
)
from tests.distributed.running import (
    RAYDIALOG,
    Command,
    alive,
    descendants,
    eventually,
    plain_environment,
    saved_step,
    write_config,
)
from tests.endpoints import JsonHandler, serving
from tests.tiny import train_here

ALL = "wandb,mlflow,trackio"


@pytest.fixture
def stores(tmp_path, monkeypatch):
    """Points each client at a folder. Gives each tracker's (run, step, metric, value) rows."""
    for name in [name for name in os.environ if name.startswith(("WANDB", "MLFLOW", "TRACKIO"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "WANDB_MODE": "offline",
        **{f"WANDB{kind}_DIR": tmp_path for kind in ("", "_DATA", "_CACHE", "_CONFIG")},
        "TRACKIO_DIR": tmp_path / "trackio",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")  # For this process, which reads its files.

    def wandb():
        for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")):
            for row in offline_history(file):
                step = int(row["_step"])
                yield from ((file.name, step, name, json.loads(row[name])) for name in row)

    def mlflow():
        return query(tmp_path / "mlflow.db", "select run_uuid, step, key, value from metrics")

    def trackio():
        rows = query(tmp_path / "trackio/raydialog.db", "select run_id, step, metrics from metrics")
        return [(run, step, *item) for run, step, all in rows for item in json.loads(all).items()]

    return {"wandb": wandb, "mlflow": mlflow, "trackio": trackio}


def query(file, sql):
    with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as database:
        return database.execute(sql).fetchall()


def check_has_each_step_once(stored, out):
    """Each trial is one run, with the rewards of steps.parquet and the NLLs of the results."""
    stored = sorted(stored, key=lambda row: row[:3])
    for metric, table in [("train/reward", "steps"), ("eval/nll", "results")]:
        found, expected = {}, {}
        for run, step, _, value in (row for row in stored if row[2] == metric):
            found.setdefault(run, []).append((step, round(value, 9)))
        for row in pq.read_table(out / f"{table}.parquet").to_pylist():
            value = round(row[metric.partition("/")[2]], 9)
            expected.setdefault(row["trial"], []).append((row["step"], value))
        assert sorted(found.values()) == sorted(expected.values())


def test_an_extended_trial_goes_on_in_its_run(stores, dialogues, tmp_path):
    train_here(dialogues, out := tmp_path / "out", train__max_steps=3)  # Sent only afterwards.
    train_here(dialogues, out, train__max_steps=9, train__report_to="trackio")
    check_has_each_step_once(stores["trackio"](), out)
    assert not any(row[2] == "rollouts" for row in stores["trackio"]())
    configs = str(query(tmp_path / "trackio/raydialog.db", "select config from configs"))
    assert dialogues.name in configs and str(dialogues.parent) not in configs


def test_a_trackio_space_is_created_private(monkeypatch):
    calls = []

    def init(project, **options):
        calls.append(options)
        return SimpleNamespace(_next_step=0)

    monkeypatch.setitem(sys.modules, "trackio", SimpleNamespace(init=init))
    TrackioRun(RunInfo("group", "id", "trial", "name", {}))
    assert calls[0]["private"] is True


@pytest.mark.slow
@pytest.mark.parametrize("senders_too", [False, True])
def test_after_a_kill_every_tracker_has_each_step_once(stores, dialogues, tmp_path, senders_too):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def reward(completions, **_):\n"
        "    time.sleep(1 if os.path.exists('slowly') else 0)\n"
        "    return [float(len(str(each))) for each in completions]\n"
    )
    values = {"train__batch_size": 1, "train__epochs": 4, "train__checkpoint_seconds": 25}
    reward = {"reward__kind": "function", "reward__function": "slow.py:reward"}
    config, out = write_config(tmp_path, dialogues, **values, **reward), tmp_path / "out"
    arguments = [*RAYDIALOG, "train", config, "actors.samplers=0", f"train.report_to={ALL}"]
    arguments += ["train.report_rollouts=true", "--out", out]
    (tmp_path / "slowly").touch()
    first = Command(arguments, tmp_path, plain_environment(tmp_path))
    first.until(lambda: first.output.count("has this sweep as") == 3)

    def is_ahead_of_a_checkpoint():
        sent = max((row[1] for row in stores["mlflow"]()), default=0)
        return sent > saved_step(out / "seed=0") > 0

    first.until(is_ahead_of_a_checkpoint)
    senders = descendants(first.process.pid)
    for process in [first.process, *(senders if senders_too else ())]:
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(senders))
    (tmp_path / "slowly").unlink()
    for _ in range(2):  # The last has nothing to train, or to send.
        assert "failed" not in Command(arguments, tmp_path, plain_environment(tmp_path)).finish()

    assert raydialog.load_steps(out).step.tolist() == list(range(1, 4 * 97 + 1))
    for read in stores.values():
        check_has_each_step_once(read(), out)
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/table/rollouts_*"))
    assert any(row[2] == "rollouts" for row in stores["trackio"]())
    sample = json.loads(next(tmp_path.glob("mlruns/**/rollouts/step-1.json")).read_text())
    assert sample["columns"] == ["context", "reply", "reward"] and len(sample["data"]) == 1
    assert query(tmp_path / "mlflow.db", "select name, status from runs") == [
        ("seed=0", "FINISHED")
    ]
    assert ("loss.alpha", "0.5") in query(tmp_path / "mlflow.db", "select key, value from params")


@pytest.mark.slow
def test_a_sweeps_trials_are_runs_of_one_group(stores, dialogues, tmp_path):
    config, out = write_config(tmp_path, dialogues, actors__cpus=1), tmp_path / "out"
    given = ["seed=0,1", "actors.samplers=0", f"train.report_to={ALL}", "--out", out]
    Command([*RAYDIALOG, "tune", config, *given], tmp_path, plain_environment(tmp_path)).finish()
    for read in stores.values():
        check_has_each_step_once(read(), out)
    groups = query(tmp_path / "mlflow.db", "select value from tags where key = 'sweep'")
    assert len(groups) == 2 and groups[0] == groups[1] and groups[0][0].startswith("tiny 20")


@pytest.mark.slow
def test_a_dead_server_is_a_warning_and_is_sent_everything_later(
    stores, dialogues, tmp_path, monkeypatch, caplog
):
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        outcome = train_here(dialogues, out := tmp_path / "out", train__report_to="mlflow")
    assert outcome.best_model
    assert "mlflow failed for seed=0: " in caplog.text and "secret" not in caplog.text
    train_here(dialogues, out, train__report_to="mlflow")
    check_has_each_step_once(stores["mlflow"](), out)


class WandbServer(JsonHandler):
    """As much of W&B's service as one run needs. It keeps the run's history in `requests`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.server.bodies.append(json.dumps(asked))
        history, query = self.server.requests, asked.get("query", "")
        if self.path.endswith("/file_stream"):
            history += asked.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            return self.send(200, {})
        project = {"id": "p", "name": "raydialog", "entity": {"id": "e", "name": "me"}}
        run = {"id": "r", "name": "r", "displayName": "r", "project": project, "config": "{}"}
        run |= {"historyLineCount": len(history), "historyTail": json.dumps(history[-1:])}
        run |= {"eventsTail": "[]", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        run |= {"eventsLineCount": 0, "logLineCount": 0}
        answers = {
            "RunResumeStatus": {"model": project | {"bucket": run if history else None}},
            "upsertBucket": {"upsertBucket": {"bucket": run}},
            "viewer": {"viewer": {"id": "v", "entity": "me", "username": "me", "flags": "{}"}},
        }
        found = [{"data": answer} for word, answer in answers.items() if word in query]
        self.send(200, found[0] if found else {"errors": [{"message": "unknown"}]})


@pytest.mark.slow
def test_wandb_online_goes_on_after_the_step_that_its_server_has(
    stores, dialogues, tmp_path, monkeypatch, caplog
):
    with serving(WandbServer, monkeypatch) as server:
        server.bodies = []
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", server.url.removesuffix("/v1"))
        for steps in (3, 9):
            train_here(
                dialogues, tmp_path / "out", train__max_steps=steps, train__report_to="wandb"
            )
    assert "failed" not in caplog.text
    for private_text in (tmp_path, dialogues.parent, sys.prefix, f'"{socket.gethostname()}"'):
        assert not [body for body in server.bodies if str(private_text) in body]
    assert not any('"rollouts"' in row for row in server.requests)
    rows = list(map(json.loads, server.requests))
    stored = [("run", row["_step"], *item) for row in rows for item in row.items()]
    check_has_each_step_once(stored, tmp_path / "out")


def test_a_client_that_crashes_stops_no_training(dialogues, tmp_path, monkeypatch, caplog):
    (tmp_path / "wandb.py").write_text("import os; os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    assert train_here(dialogues, tmp_path / "out", train__report_to="wandb").best_model
    assert "for seed=0: its client ended with the status 7. The same command" in caplog.text


@pytest.mark.slow
def test_a_run_that_is_refused_holds_up_no_other(stores, dialogues, tmp_path):
    config, out = write_config(tmp_path, dialogues, actors__cpus=1), tmp_path / "out"
    arguments = [*RAYDIALOG, "tune", config, "actors.samplers=0", "train.report_to=mlflow"]
    arguments += ["seed=0,1", "--out", out]
    Command(arguments, tmp_path, plain_environment(tmp_path)).finish()
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database, database:
        ((refused,),) = database.execute("select run_uuid from runs where name = 'seed=0'")
        database.execute(
            f"create trigger refuse before insert on metrics when new.run_uuid = '{refused}' "
            "begin select raise(abort, 'refused'); end"
        )
    said = Command([*arguments, "train.epochs=3"], tmp_path, plain_environment(tmp_path)).finish()
    assert "mlflow failed for seed=0" in said and "failed for seed=1" not in said
    last = query(tmp_path / "mlflow.db", "select max(step) from metrics group by run_uuid")
    assert sorted(last) == [(14,), (21,)]


def test_a_missing_client_is_refused_before_training(dialogues, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "find_spec", lambda name: None)
    with pytest.raises(raydialog.InputError, match=r"pip install 'raydialog\[mlflow\]'"):
        train_here(dialogues, tmp_path / "out", train__report_to="mlflow")
    assert not (tmp_path / "out").exists()


def test_the_hub_is_reached_only_for_a_space_and_the_users_choices_stand():
    assert quiet_environment({})["HF_HUB_OFFLINE"] == "1"
    asked = quiet_environment({"TRACKIO_SPACE_ID": "a/b", "WANDB_ERROR_REPORTING": "true"})
    assert "HF_HUB_OFFLINE" not in asked and asked["WANDB_ERROR_REPORTING"] == "true"
