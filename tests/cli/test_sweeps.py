"""`tune` and `train` where no Ray is needed: refusals, and a trial in this process."""

import json
import logging
import resource
import signal
import subprocess
import sys
import zipfile

import pytest

import raydialog
from raydialog.cli.main import main
from raydialog.storage import Location
from raydialog.sweeps.lock import claimed
from tests.distributed.running import Undisturbed, statuses, write_config
from tests.tiny import write_dialogues

HERE = "actors.samplers=0"


@pytest.fixture
def run(monkeypatch, tmp_path, dialogues, capsys):
    """Gives the exit status, which for a refusal is its line, and what was printed."""
    write_config(tmp_path, dialogues)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, value in [("handlers", []), ("propagate", True), ("level", logging.NOTSET)]:
        monkeypatch.setattr(logging.getLogger("raydialog"), name, value)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["raydialog", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    return run


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("tiny.yaml loss.alhpa=1", "did you mean loss.alpha?"),
        ("tiny.yaml loss.alpha=0,-0.1", "loss.alpha=-0.1: it should be greater than or equal to 0"),
        ("frames", "Frames is not in"),
        ("tiny.yaml data.path=nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("tiny.yaml --out tiny.yaml/out", "tiny.yaml/out can't be written to: Not a directory"),
        ("tiny.yaml --out /", "is a whole bucket or disk"),
        ("tiny.yaml actors.cpus=4096", "needs 4096 CPU, which can never fit"),
        ("tiny.yaml actors.cpus=1 actors.samplers=4096", "needs 4096 CPU, which can never fit"),
        ("tiny.yaml train.select=reward/overlp", "train.select=reward/overlp: use one of reward"),
        ("tiny.yaml train.select=reward/overlap", "use one of reward"),
        ("tiny.yaml train.select=kl", "only with loss.kl"),
        ("tiny.yaml train.select=train_reward loss.alpha=0,1", "doesn't measure it"),
        ("tiny.yaml loss.pretrain_epochs=2", "the reward would never be used"),
        ("tiny.yaml loss.pretrain_epochs=1 train.max_steps=7", "the reward would never be used"),
        ("tiny.yaml loss.mle=0 loss.alpha=0", "no trial would learn anything"),
        ("tiny.yaml data.vocabulary=8,300 tuner.asha=true", "on different scales"),
        ("tiny.yaml policy.width=8000", "policy.width=8000: the limit is 4,096"),
        ("tiny.yaml policy.embedding=100000000", "the limit is 4,096"),
        ("tiny.yaml loss.group=10000000", "the limit is 1,024"),
        ("tiny.yaml train.micro_batches=1000000", "the limit is 256"),
        (f"tiny.yaml data.max_response={10**20}", "the limit is 32,768"),
        (f"tiny.yaml data.max_context={10**20}", "the limit is 1,000,000,000"),
        ("tiny.yaml loss.group=1000 data.max_response=9999", "the limit is 20,000,000"),
        ("tiny.yaml --out ~nobody-here/x", "a home folder that doesn't exist"),
        ("tiny.yaml data.path=~nobody-here/x", "a home folder that doesn't exist"),
        ("tiny.yaml --out \udcff", "is not UTF-8"),
        ("tiny.yaml actors.cpus=1,2 tuner.method=optuna", "Optuna can't search actors.cpus"),
    ],
)
def test_bad_input_is_one_line_before_ray_starts(run, tmp_path, arguments, said):
    line, printed = run("tune", *arguments.split())
    assert line.startswith("error: ") and said in line and "\n" not in line
    assert not printed and not (tmp_path / "runs").exists()


def test_a_truncated_corpus_is_named(run, tmp_path):
    (folder := tmp_path / "data" / "frames").mkdir(parents=True)
    with zipfile.ZipFile(file := folder / "frames.zip", "w") as archive:
        archive.writestr("frames.json", json.dumps([{"turns": []}] * 100))
    file.write_bytes(file.read_bytes()[:500])
    line, _ = run("tune", "frames")
    assert line.startswith("error: ") and str(file) in line and "\n" not in line


def test_a_cluster_address_of_the_wrong_kind_is_explained(run, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    assert "is for submitting jobs" in run("tune", "tiny.yaml")[0]


def test_a_trial_without_actors_needs_no_ray(tmp_path, dialogues):
    script = "import sys; sys.modules['ray'] = None; from raydialog.cli.main import main; main()"
    command = [sys.executable, "-c", script, "train", write_config(tmp_path, dialogues)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert raydialog.load(done.stdout.partition("Best model: ")[2].splitlines()[0])


def test_the_same_command_repeats_nothing_and_more_epochs_extend(run, tmp_path, dialogues):
    command, out = ("train", "tiny.yaml", HERE, "--out", "out"), tmp_path / "out"
    first = run(*command)
    saved, seconds = contents(out / "seed=0"), raydialog.load_results(out).train_seconds.tolist()
    assert run(*command) == first and first[0] == 0
    assert contents(out / "seed=0") == saved

    assert run(*command, "train.epochs=4")[0] == 0
    assert raydialog.load_results(out).train_seconds.tolist()[:2] == seconds
    Undisturbed(tmp_path / "alone", dialogues, train__epochs=4).check(out, "seed=0")


def test_other_settings_or_data_or_a_second_driver_are_refused_and_harm_nothing(run, tmp_path):
    own = write_dialogues(tmp_path / "own.jsonl")
    command = ("train", "tiny.yaml", HERE, "data.path=own.jsonl", "--out", "out")
    run(*command)
    saved = contents(tmp_path / "out")

    assert "(train.lag was 0, now 1)" in run(*command, "train.lag=1")[0]
    assert "(seed was 0, now 1)" in run(*command, "seed=1")[0]
    assert "longer but not shorter" in run(*command, "train.epochs=1")[0]
    with claimed(Location.of(tmp_path / "out")):
        assert "another sweep is running" in run(*command)[0]
    own.write_text(own.read_text().replace("w1 ", "w2 ", 1))
    assert "whose data has changed since" in run(*command)[0]
    assert contents(tmp_path / "out") == saved


def test_the_refusal_of_a_changed_reward_says_how_it_changed(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def reward(completions, **_):\n"
        "    from pathlib import Path\n"
        "    return [float(Path('score.txt').read_text())] * len(completions)\n"
    )
    command = f"train tiny.yaml {HERE} reward.kind=function reward.function=mine.py:reward"
    ends = []
    for score in ("1", "100"):
        (tmp_path / "score.txt").write_text(score)
        ends.append(run(*command.split(), "train.max_steps=1")[0])
    assert ends[0] == 0 and "on the stored probes, such as 100 for 1); restore it" in ends[1]


def test_a_damaged_checkpoint_gives_way_to_the_one_before_aloud(run, tmp_path, dialogues, caplog):
    command = ("train", "tiny.yaml", HERE, "--out", "out")
    logging.getLogger("raydialog").addHandler(caplog.handler)
    run(*command)
    newest = max((tmp_path / "out" / "seed=0" / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-9])
    assert run(*command, "train.epochs=3")[0] == 0
    assert f"{newest} is damaged" in caplog.text
    # The model whose checkpoint was lost is kept too, which an undisturbed run has no cause to do.
    alone = Undisturbed(tmp_path / "alone", dialogues, train__epochs=3)
    alone.check(tmp_path / "out", "seed=0", but=["folder"])
    second = raydialog.load_results(tmp_path / "out").iloc[1]
    assert second.epoch == 2 and second.folder.startswith(f"kept/step-{second.step}-")


def test_a_diverged_trial_is_marked_and_the_exit_status_says_so(run, tmp_path):
    code, printed = run("train", "tiny.yaml", HERE, "train.learning_rate=1e30", "--out", "out")
    assert code == 1 and "diverged at step" in printed
    assert statuses(tmp_path / "out") == {"seed=0": "failed"}


def test_a_write_that_fails_stops_the_sweep_and_harms_nothing(run, tmp_path, dialogues):
    command, out = ("train", "tiny.yaml", HERE, "--out", "out"), tmp_path / "out"
    run(*command)
    saved, rows = contents(out / "seed=0" / "checkpoints"), raydialog.load_results(out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (min(map(len, saved.values())) // 2, limits[1]))
    try:
        line, _ = run(*command, "train.epochs=3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line.startswith(f"error: can't write to {out}: File too large")
    assert contents(out / "seed=0" / "checkpoints") == saved
    assert raydialog.load_results(out).equals(rows)

    assert run(*command, "train.epochs=3")[0] == 0
    Undisturbed(tmp_path / "alone", dialogues, train__epochs=3).check(out, "seed=0")


def test_settings_without_effect_are_named_in_a_line_and_not_recorded(run, tmp_path, caplog):
    logging.getLogger("raydialog").addHandler(caplog.handler)
    run("train", "tiny.yaml", HERE, "--out", "first")
    (tmp_path / "next.yaml").write_text("reward.kind: overlap\ndata.path: demo")
    given = "data.tokens=bpe data.vocabulary=20 policy.vectors=/none critic.width=9 tuner.draws=3"
    start = "train.start_from=first/seed=0/model", "train.max_steps=1"
    assert run("train", "next.yaml", HERE, *start, *given.split(), "--out", "out")[0] == 0

    (line,) = (line for line in caplog.messages if "no effect" in line)
    assert all(override.partition("=")[0] in line for override in given.split())
    recorded = json.loads((tmp_path / "out/sweep.json").read_text())["settings"]
    card = json.loads((tmp_path / "out/seed=0/model/raydialog.json").read_text())
    limits = {"max_context": 24, "max_response": 10}  # The saved model's.
    assert {key: value for key, value in recorded["data"].items() if key != "columns"} == {
        "path": "demo",
        "tokens": "words",
        "vocabulary": None,
        "split_version": 2,
        **limits,
    }
    assert card["data"] == recorded["data"]
    assert recorded["policy"]["vectors"] is None and recorded["critic"]["width"] == 64


@pytest.mark.parametrize(
    "name",
    [
        "test.parquet",
        "steps.parquet",
        "pace.json",
        ".driver",
        ".lock",
        "sweep.json",
        "seed=0/responses.jsonl",
    ],
)
def test_a_users_file_in_the_way_is_refused_before_training_and_unharmed(run, tmp_path, name):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    line, _ = run("train", "tiny.yaml", HERE, "--out", "out")
    assert name.partition("/")[0] in line and "--out" in line
    assert contents(tmp_path / "out") == {file: b"mine"}


def test_a_resume_clears_partial_files_and_leaves_the_users_own(run, tmp_path):
    command, trial = ("train", "tiny.yaml", HERE, "--out", "out"), tmp_path / "out" / "seed=0"
    run(*command)
    mine = [trial / "checkpoints/backup.safetensors", trial / "checkpoints/old/notes.txt"]
    left = [
        trial / "model/.raydialog.json.0123abcd.partial",
        trial / "../.sweep.json.0123abcd.partial",
    ]
    for file in mine + left:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert run(*command, "train.epochs=3")[0] == 0
    assert [file.exists() for file in mine + left] == [True, True, False, False]


@pytest.mark.parametrize("harm", ["cut", "deleted"])
@pytest.mark.parametrize(
    "name", ["results.parquet", "sweep.json", "trials.json", "test.parquet", "report/index.html"]
)
def test_damaged_bookkeeping_is_rebuilt(run, tmp_path, name, harm):
    command, out = ("train", "tiny.yaml", HERE, "--out", "out"), tmp_path / "out"
    first, before = run(*command), raydialog.load_results(out)
    file = out / name
    file.write_bytes(file.read_bytes()[:200]) if harm == "cut" else file.unlink()
    assert run(*command) == first
    assert raydialog.load_results(out).equals(before)
    assert "(train.lag was 0, now 1)" in run(*command, "train.lag=1")[0]


def test_escape_codes_in_names_never_reach_the_terminal(tmp_path, dialogues):
    (file := tmp_path / "\x1b[31m.jsonl").write_bytes(dialogues.read_bytes())
    command = [sys.executable, "-m", "raydialog", "train", write_config(tmp_path, file), HERE]
    done = subprocess.run([*command, "--out", "\x1b[2J"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and b"\x1b" not in done.stdout + done.stderr
