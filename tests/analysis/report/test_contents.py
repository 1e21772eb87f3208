"""What the report says and shows."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import raydialog
from raydialog.analysis.cautions import cautions
from raydialog.analysis.report import figures
from raydialog.analysis.report.galleries import galleries
from raydialog.analysis.report.opening import build_opening
from raydialog.analysis.report.provenance import build_provenance_table
from raydialog.analysis.report.replies import side_by_side
from raydialog.analysis.results import STEPS, TRIALS
from raydialog.analysis.verdict import analyse
from raydialog.config.keys import validate
from raydialog.config.settings import Settings
from raydialog.storage import Location, write_parquet
from raydialog.training.trial_folder import RESPONSES, RESPONSES_BEFORE
from tests.analysis.conftest import report_on
from tests.analysis.test_summary import seeds


def opening_of(out):
    return build_opening(analyse([out]).verdicts[0])


def page_of(out):
    return (report_on([out]) / "index.html").read().decode()


def commands(page):
    return [html.unescape(text) for text in re.findall(r"<pre[^>]*>(.*?)</pre>", page)]


def write_replies(file, reply):
    rows = [
        {"context": ["Hi", f"Room {n}?"], "reference": "", "response": reply} for n in (1, 1, 2)
    ]
    file.write("\n".join(map(json.dumps, rows)).encode())


@pytest.fixture
def drawn(monkeypatch):
    """Gives the axes of each figure by name, in place of its files."""
    monkeypatch.setattr(figures, "_picture", lambda axes: axes)

    def draw(out):
        every = galleries(analyse([out])).values()
        return {panel.name: panel.picture for gallery in every for panel in gallery.panels}

    return draw


@pytest.mark.parametrize(
    ("changed", "title", "tone"),
    [
        ({"sampled_reward": 2}, "The reward rose.", "good"),
        ({"sampled_reward": 2, "nll": 3}, "The reward rose, but NLL got worse.", "mixed"),
        ({"sampled_reward": 2, "check/fair": 0.5}, "The reward rose, but a check fell", "bad"),
        ({"sampled_reward": 0.5}, "The reward fell.", "bad"),
        ({"nll": 3}, "The reward did not clearly rise, and NLL got worse.", "bad"),
        ({}, "The reward did not clearly rise.", "neutral"),
    ],
)
def test_the_title_is_the_answer(sweep_of, changed, title, tone):
    control = {"nll": 2, "sampled_reward": 1, "check/fair": 1}
    said = opening_of(sweep_of({0: seeds(**control), 1: seeds(**control | changed)}))
    assert said.title.startswith(title) and said.tone == tone


def test_the_opening_gives_both_sides_the_control_s_margin_and_the_words_it_uses(sweep_of):
    out = sweep_of({0: seeds(nll=2, sampled_reward=1), 1: seeds(nll=4, sampled_reward=2)})
    said = opening_of(out)
    # The seeds are 1% apart, so their means are 1.01 times these.
    assert "a mean reward of 2.020; the control, trained without" in said.paragraphs[0]
    assert "NLL +2.020 ± 0.050 against its control: clearly worse" in said.paragraphs[1]
    nll = said.changes[1]
    assert said.table.shown()[2] == ["NLL", "2.020", "4.040", "+2.020 ± 0.050", "worse"]
    assert nll.meaning.endswith("Lower is better.") and {"α", "control", "±"} <= set(said.terms)


def test_an_interval_that_seems_to_contradict_its_verdict_is_explained(sweep_of):
    # Differences of 0.1, 0.07 and 0.13 give p = 0.029, which a second price doubles.
    control = [{"nll": 2, "bleu2": 5, "distinct2": 0.5}] * 3
    tuned = [control[0] | {"bleu2": 5 - loss} for loss in (0.1, 0.07, 0.13)]
    said = opening_of(sweep_of({0: control, 1: tuned}))
    assert [change.outcome.label for change in said.changes] == ["no clear change"] * 3
    assert said.details[0].startswith("An interval that leaves out 0")


def test_a_lone_run_gives_its_validation_reward_and_says_that_it_is_no_test(sweep_of):
    run = {"nll": [4, 3, 2], "sampled_reward": [0.1, 0.2, 0.7], "sampled_tokens": [0, 0, 9]}
    (said,) = opening_of(sweep_of({1: [run]})).paragraphs
    assert "0.700 at step 30, against 0.200 at step 20" in said and "no test" in said


def test_a_model_from_pretraining_is_not_passed_off_as_the_reward_s(sweep_of, drawn):
    run = {"nll": [2, 3, 4], "sampled_tokens": [0, 0, 9]}
    out = sweep_of({1: [run, run | {"nll": [5, 4, 3]}]})
    write_replies(out / "a1-s0" / RESPONSES, "early")
    analysis = analyse([out])
    ((source, _),) = side_by_side(analysis.verdicts[0])[0].replies
    assert source.label == "Chosen from pre-training, α = 1"
    assert "the reward had no part in that model" in opening_of(out).details[-1]
    assert "before any reward, under α = 1 (1 of 2 seeds)" in cautions(analysis)[0]
    assert list(drawn(out)["epoch-nll"].lines[-1].get_xdata()) == [2, 2]


@pytest.mark.parametrize(("nll", "is_told"), [([2, 3], True), ([3, 2], False)])
def test_a_control_that_was_chosen_much_earlier_is_pointed_out(sweep_of, nll, is_told):
    def trials(nll, reward):
        return [{"nll": nll, "sampled_reward": [reward + n] * 2} for n in range(2)]

    about = {"select": "sampled_reward", "settings": {"loss": {"mle": 1}}}
    out = sweep_of({0: trials(nll, 0), 1: trials([3, 2], 5)}, **about)
    assert ("from step 10 on average" in " ".join(cautions(analyse([out])))) == is_told


def test_the_replies_are_the_best_model_s_beside_its_own_before_the_reward(sweep_of):
    tuned = [{"nll": [4, 3, last], "sampled_tokens": [0, 0, 9]} for last in (2, 1)]
    out = sweep_of({0: [3, 3.1], 1: tuned})
    for trial in ("a0-s0", "a0-s1", "a1-s0", "a1-s1"):
        write_replies(out / trial / RESPONSES, f"after {trial}")
    (verdict,) = analyse([out]).verdicts
    assert [reply.text for _, reply in side_by_side(verdict)[0].replies] == [
        "after a0-s0",
        "after a1-s1",
    ]

    write_replies(out / "a1-s1" / RESPONSES_BEFORE, "before")
    first, second = side_by_side(verdict)
    assert (first.context[-1], second.context[-1]) == ("Room 1?", "Room 2?")
    assert [(s.label, s.detail, s.is_best, reply.text) for s, reply in first.replies] == [
        ("After pre-training, before the reward, α = 1", "seed 1, step 20", False, "before"),
        ("Control, α = 0", "seed 0, step 10", False, "after a0-s0"),
        ("After training, α = 1", "seed 1, step 30", True, "after a1-s1"),
    ]


def test_the_page_links_to_every_file_and_has_no_path_that_a_move_would_break(sweep_of, tmp_path):
    out = sweep_of({0: [{"nll": [3, 2]}], 1: [{"nll": [4, 3]}]})
    page, folder = page_of(out), Path(out.path, "report")
    links = set(re.findall(r'href="([^#"]+)"', page))
    assert all((folder / link).is_file() for link in links)
    assert {f"figures/{file.name}" for file in (folder / "figures").iterdir()} < links
    assert {"tables/settings.tex", "tables/provenance.csv"} < links
    image = Image.open(folder / "figures/epoch-nll.png").convert("RGB")
    assert image.width == 1200 and image.getpixel((0, 0)) == (255, 255, 255)
    assert str(tmp_path) not in page
    assert not re.search("BLEU|distinct|KL", page.partition("</style>")[2])


def test_where_a_control_is_best_both_models_have_their_commands(sweep_of):
    out = sweep_of({0: [2], 1: [3]})
    trials = {
        f"a{alpha}-s0": validate(Settings, {"policy.model": "some/model", "loss.alpha": alpha})
        for alpha in (0, 1)
    }
    stored = {name: settings.model_dump(mode="json") for name, settings in trials.items()}
    (out / TRIALS).write(json.dumps({"trials": stored}).encode())
    chat, export, rerun, other_chat, _, other_rerun = commands(page_of(out))
    assert (chat, other_chat) == ("raydialog chat a0-s0/model", "raydialog chat a1-s0/model")
    assert export.startswith("raydialog export a0-s0/model")
    assert "loss.alpha=0" in rerun.split() and "loss.alpha=1" in other_rerun.split()


def test_many_trials_fingerprints_take_a_row_and_come_after_the_settings(sweep_of):
    prints = {f"data of trial-{n}": "ab" * 32 for n in range(400)}
    out = sweep_of({0: [2]}, fingerprints=prints, settings={"train": {"epochs": 3}})
    rows = build_provenance_table(analyse([out])).rows
    assert rows[1] == ["train.epochs", "3"] and rows[-1] == ["fingerprint.data", "ab" * 8]
    assert len(rows) == 5


def test_the_reward_and_each_check_are_drawn_against_the_kl(sweep_of, drawn):
    run = {"nll": [3, 2, 1], "reply_kl": [np.nan, 0, 8], "sampled_reward": [0, 1, 2]}
    axes = drawn(sweep_of({1: [run | {"check/fair": [4, 5, 3]}]}))
    assert axes["kl-sampled_reward"].lines[0].get_xydata().tolist() == [[0, 1], [8, 2]]
    assert axes["kl-check-fair"].lines[0].get_xydata().tolist() == [[0, 5], [8, 3]]


def test_bands_stay_in_the_frame_and_what_never_changes_has_no_figure(sweep_of, drawn):
    trials = [{"nll": [3, 2], "length": [5, n], "word_repeats": [0, 0]} for n in (1, 40)]
    axes = drawn(sweep_of({1: trials}))
    low, high = axes["epoch-length"].get_ylim()
    assert low < 1 and high > 40 and set(axes) == {"epoch-nll", "epoch-length"}


def test_a_long_run_s_steps_are_averaged_over_stretches_and_seeds(sweep_of, drawn):
    out, step = sweep_of({1: [2, 3, {"status": "failed"}]}), np.arange(1, 1001)
    rows = [
        pd.DataFrame({"trial": f"a1-s{seed}", "step": step, "reward": step + 10 * seed, "kl": None})
        for seed in range(3)
    ]
    write_parquet(out / STEPS, pa.Table.from_pandas(pd.concat(rows), preserve_index=False))
    axes = drawn(out)
    points = axes["step-reward"].lines[0].get_xydata()
    # Steps 1 to 10 have a mean of 5.5, and the two seeds that didn't fail add 0 and 10 to it.
    assert len(points) == 100 and points[0].tolist() == [5.5, 10.5] and "step-kl" not in axes
    assert len(raydialog.load_steps(out.path)) == 3000


def test_lost_or_damaged_steps_cost_only_their_curves(sweep_of, drawn, caplog):
    out = sweep_of({1: [{"nll": [3, 2]}]})
    assert raydialog.load_steps(out.path).columns.tolist() == ["trial", "step"]
    (out / STEPS).write(b"PAR1")
    assert set(drawn(out)) == {"epoch-nll"} and "no curves over steps" in caplog.text


@pytest.mark.slow
def test_the_page_s_command_trains_the_same_weights_again(dialogues, tmp_path):
    config = {"data.path": dialogues, "policy.width": 16, "policy.embedding": 16}
    config |= {"reward.kind": "overlap", "loss.alpha": 0.5, "loss.pretrain_epochs": 1}
    config |= {"train.epochs": 2, "train.batch_size": 8, "actors.samplers": 0, "seed": [3, 4]}
    first = raydialog.sweep(config, out=tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    page = page_of(Location.of(moved))
    chat, rerun = map(shlex.split, commands(page))
    again = raydialog.train({}, rerun[2:-2], tmp_path / "again")
    assert first.best_model.endswith(chat[2]) and "before the reward" in page
    weights = [Path(m, "model.safetensors") for m in (Path(moved, chat[2]), again.best_model)]
    assert weights[0].read_bytes() == weights[1].read_bytes()
