"""What the page shows for each kind of run: its opening, replies, tables and figures."""

import csv
import html
import io
import json
import re

import numpy as np
import pyarrow as pa
import pytest

from raydialog.analysis import tables
from raydialog.analysis.answer import headline
from raydialog.analysis.conversations import before_and_after
from raydialog.analysis.report import figures
from raydialog.analysis.report.galleries import galleries
from raydialog.analysis.results import RESULTS, STEPS, read_table
from raydialog.analysis.summary import summary
from raydialog.analysis.verdict import analyse
from raydialog.storage import write_parquet
from raydialog.training.trial_folder import (
    RESPONSES,
    RESPONSES_BEFORE,
    played_file,
    read_test_scores,
    write_test_scores,
)
from tests.analysis.conftest import report_on

PRETRAINED_RUN = {"nll": [4, 3, 2], "sampled_reward": [0.1, 0.2, 0.7], "sampled_tokens": [0, 0, 9]}


@pytest.fixture(autouse=True)
def skip_image_encoding(monkeypatch):
    """Encoding the images takes most of a report's time, and no test here reads them."""
    for name in ("_svg", "_png"):
        monkeypatch.setattr(figures, name, lambda figure: b"")


@pytest.fixture
def write_run(sweep_of):
    """Return a function that writes one trial, with tested models at step 0 and step 10."""

    def write(name, columns, **manifest):
        timeline = {"step": [0, 10], "sampled_tokens": [0, 9], "nll": [3, 2]}
        out = sweep_of({1: [timeline | columns]}, name, **manifest)
        rows = read_table(out / RESULTS).to_pylist()
        rows[0]["weights"] = rows[0].get("weights") or "start"
        scores = read_test_scores(out / "a1-s0")
        template = next(iter(scores.values()))
        size = len(template["pairs"])
        for row in rows:
            values = {key: np.full(size, float(row[key])) for key in ["nll", *columns]}
            scores[row["weights"]] = template | values
        write_test_scores(out / "a1-s0", scores)
        weights = pa.array([row["weights"] for row in rows])
        table = read_table(out / RESULTS).drop_columns("weights").append_column("weights", weights)
        write_parquet(out / RESULTS, table)
        return out

    return write


@pytest.fixture
def weighted_runs(write_run):
    """Two runs that differ only in `reward.weight`."""
    return [
        write_run(f"w{n}", {"sampled_reward": [0.101 * n, 0.08 * n]}, settings={"reward": reward})
        for n, reward in ((1, {"weight": 1}), (2, {"weight": 2}))
    ]


@pytest.fixture
def draw_axes(monkeypatch):
    """Return a function that gives the axes of each figure by name, in place of its files."""
    monkeypatch.setattr(figures, "_picture", lambda axes: axes)

    def draw(*outs):
        sections = galleries(analyse(outs)).values()
        return {panel.name: panel.picture for gallery in sections for panel in gallery.panels}

    return draw


def render_page(*outs):
    return (report_on(outs) / "index.html").read().decode().partition("</style>")[2]


def strip_tags(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def get_opening(page):
    return page.partition("<nav>")[0]


def get_column(table, title):
    header, *rows = table.shown()
    return [row[header.index(title)] for row in rows]


def get_legend(axes):
    return [text.get_text() for legend in axes.figure.legends for text in legend.texts]


def repeat_seeds(**columns):
    return [{name: value * scale for name, value in columns.items()} for scale in (1, 1.01, 1.02)]


def test_each_run_is_below_its_own_start(weighted_runs):
    table = tables.held_out_table(analyse(weighted_runs))
    assert list(
        zip(*(get_column(table, t) for t in ("setting", "sampled reward ↑")), strict=True)
    ) == [
        ("the start of α = 1 in w1", "0.101"),
        ("α = 1 in w1", "0.080"),
        ("the start of α = 1 in w2", "0.202"),
        ("α = 1 in w2", "0.160"),
    ]


def test_comparison_opens_with_what_differs_and_what_is_comparable(weighted_runs):
    text = strip_tags(render_page(*weighted_runs).partition('<section class="answer')[0])
    assert "What differs between the runs key w1 w2 reward.weight 1 2 CSV" in text
    assert "Not comparable: sampled reward." in text and "Comparable: NLL." in text


def test_comparison_shows_a_reply_of_each_run_first(weighted_runs):
    for out in weighted_runs:
        rows = [{"context": f"Room {n}?", "reference": "", "response": out.name} for n in range(4)]
        (out / "a1-s0" / RESPONSES).write("\n".join(map(json.dumps, rows)).encode())
    assert re.findall(r'<dd dir="auto">(.*?)</dd>', render_page(*weighted_runs)) == ["w1", "w2"] * 4


def test_curves_on_different_scales_have_separate_axes(weighted_runs, draw_axes):
    axes = draw_axes(*weighted_runs)
    assert get_legend(axes["epoch-nll"]) == ["α = 1 in w1", "α = 1 in w2"]
    assert get_legend(axes["epoch-sampled_reward"]) == ["α = 1 in w1"]
    assert get_legend(axes["epoch-sampled_reward.scale-2"]) == ["α = 1 in w2"]


def test_new_report_deletes_the_files_of_a_comparison(weighted_runs, tmp_path):
    directory = report_on(weighted_runs, tmp_path / "report")
    assert "differences.csv" in (directory / "tables").names()
    report_on(weighted_runs[:1], directory)
    names = [*(directory / "tables").names(), *(directory / "figures").names()]
    assert not [name for name in names if re.search("differences|changes-2|scale-2", name)]


def test_run_whose_best_step_is_0_is_not_tested_against_itself(write_run):
    out = write_run("run", {"nll": [2, 3], "sampled_reward": [0.815, 0.62]})
    page = render_page(out)
    assert 'data-status="start_is_best"' in page
    assert "<h2>Training did not improve on the start.</h2>" in page
    assert "corrected p" not in strip_tags(page) and 'class="outcome' not in page
    table = tables.held_out_table(analyse([out]))
    assert get_column(table, "setting") == ["the starting model", "the last model of α = 1"]
    assert get_column(table, "sampled reward ↑") == ["0.815", "0.620"]


def test_collapsed_replies_get_a_warning_and_no_better_diversity(sweep_of):
    control = repeat_seeds(nll=2, sampled_reward=1, distinct2=0.01, word_repeats=0.01)
    collapsed = repeat_seeds(nll=1.5, sampled_reward=2, distinct2=0.2, word_repeats=0.95)
    opening = get_opening(render_page(sweep_of({0: control, 1: collapsed})))
    assert 'data-warning="degenerate_responses"' in opening and "answer good" not in opening
    (row,) = [row for row in re.findall("<tr.*?</tr>", opening, re.S) if "<th>distinct-2" in row]
    assert "not tested" in row and "outcome better" not in row and "±" not in row


def test_withheld_test_has_its_reason_and_no_p_value(sweep_of):
    out = sweep_of({0: [{"nll": 3, "sampled_reward": 1}], 1: [{"nll": 2, "sampled_reward": 2}]})
    analysis, page = analyse([out]), render_page(out)
    assert 'class="answer neutral" data-status="one_seed"' in page and "outcome better" not in page
    assert headline(analysis.verdicts[0]).partition(".")[0] in strip_tags(page)
    table = tables.comparisons_table(analysis)
    assert set(get_column(table, "verdict")) == {"not tested: one seed"}
    assert {*get_column(table, "p"), *get_column(table, "corrected p")} == {"–"}


def test_page_has_every_warning(write_run):
    columns = {"sampled_reward": [1, 2], "reference_reward": [5, 5], "truncated": [0.9, 0.9]}
    out = write_run("run", columns, synthetic=True)
    analysis = analyse([out])
    expected = [warning.kind for warning in (*analysis.verdicts[0].warnings, *analysis.warnings)]
    assert re.findall(r'data-warning="(\w+)"', render_page(out)) == expected
    assert {"below_reference_reward", "truncated_responses", "single_seed"} < set(expected)


def test_every_table_is_exported_as_it_is_shown(sweep_of):
    metrics = {"sampled_reward": 1, "bleu2": 5, "distinct2": 0.5}
    out = sweep_of({0: repeat_seeds(nll=3, **metrics), 1: repeat_seeds(nll=2, **metrics)})
    page = render_page(out)
    pattern = r'<table[^>]* id="table-([\w-]+)".*?>(.*?)</table>.*?href="(.*?)"'
    row_counts = {}
    for name, markup, link in re.findall(pattern, page, re.DOTALL):
        exported = list(csv.reader(io.StringIO((out / "report" / link).read().decode())))
        assert len(exported) == markup.count("<tr"), name
        row_counts[name] = len(exported) - 1
    assert [row_counts[name] for name in ("changes", "main-comparisons", "comparisons")] == [
        4,
        2,
        4,
    ]
    assert set(re.findall(r'href="tables/[^"]*"([^>]*)>', page)) == {" download"}
    assert "no clear change" in page and "within noise" not in page


def test_replies_show_their_rewards_and_contexts_their_roles(sweep_of):
    out = sweep_of({1: [PRETRAINED_RUN]})
    line = {"context": ["Be brief", "Hi", "Room?"], "roles": ["system", "user", "user"]}
    line |= {"reference": "Yes", "reference_reward": 2}
    before = {"response": "Eh", "reward": None, "parts": {"brief": 0.5, "polite": None}}
    after = {"response": "Sure", "reward": 1.5, "parts": {"brief": 0.5, "polite": 1}}
    (out / "a1-s0" / RESPONSES_BEFORE).write(json.dumps(line | before).encode())
    (out / "a1-s0" / RESPONSES).write(json.dumps(line | after).encode())
    text = strip_tags(render_page(out))
    assert "system Be brief user Hi user Room?" in text and "Yes reward 2.000" in text
    assert "Eh reward unscored (brief 0.500, polite unscored)" in text
    assert "Sure reward 1.500 (brief 0.500, polite 1.000)" in text


def test_conversations_are_labelled_with_their_setting_seed_and_step(sweep_of):
    out = sweep_of({1: [PRETRAINED_RUN]})
    for step, reward in ((20, None), (30, 3)):
        rows = [{"messages": [{"role": "user", "content": "Hi"}], "reward": reward}]
        played_file(out / "a1-s0", step).write(json.dumps(rows).encode())
    analysis = analyse([out])
    captions = [played.caption for played in before_and_after(analysis.verdicts[0])[0]]
    assert captions == [
        "After pre-training, before the reward (α = 1, seed 0, step 20), "
        "a conversation that has no score",
        "After training (α = 1, seed 0, step 30), a conversation that earned 3.000",
    ]
    for output in (summary(analysis), render_page(out)):
        assert all(caption in output for caption in captions)


def test_opening_has_the_description_and_the_partner_s_notes(sweep_of, write_run):
    run = PRETRAINED_RUN | {"note/booked": [0.2, 0.49, 0.99]}
    text = strip_tags(get_opening(render_page(sweep_of({1: [run]}, description="<Book> a room"))))
    assert "<Book> a room" in text and "booked 0.990 (0.490 at step 20)" in text

    out = write_run("tested", {"sampled_reward": [1, 2], "note/booked": [0.49, 0.99]})
    assert "booked. 0.490 0.990 +0.500 not tested" in strip_tags(get_opening(render_page(out)))


def test_single_run_has_one_name(sweep_of):
    out = sweep_of({1: [PRETRAINED_RUN]}, "a1")
    manifest = json.loads((out / "sweep.json").read()) | {"name": "custom"}
    (out / "sweep.json").write(json.dumps(manifest).encode())
    page = render_page(out)
    assert "<h1>a1" in page and "custom" not in strip_tags(page)


def test_step_figures_list_only_their_lines_and_mark_pretraining(sweep_of, draw_axes):
    out = sweep_of({0: [{"nll": [4, 3, 2]}], 1: [PRETRAINED_RUN]})
    rows = [
        {"trial": f"a{alpha}-s0", "step": step, "loss": 1 / step, "reward": reward}
        for alpha in (0, 1)
        for step in range(1, 31)
        for reward in [step if alpha and step > 20 else None]
    ]
    write_parquet(out / STEPS, pa.Table.from_pylist(rows))
    axes = draw_axes(out)
    assert get_legend(axes["step-reward"]) == ["α = 1"]
    assert get_legend(axes["step-loss"]) == ["α = 0", "α = 1"]
    lower_line, upper_line, marker = axes["step-loss"].lines
    assert lower_line.get_linewidth() >= upper_line.get_linewidth() + 1
    assert list(marker.get_xdata()) == [20, 20]
    assert [text.get_text() for text in axes["step-loss"].texts] == ["end of pre-training"]


def test_tables_show_the_reference_reward_and_scored_fractions(write_run, draw_axes):
    columns = {"sampled_reward": [1, 2], "reference_reward": [1.5, 1.5], "reward": [1, 3]}
    columns |= {"unscored/sampled_reward": [0, 0.25], "unscored/reward": [0, 0]}
    columns |= {
        f"{end}/{name}": [1, 1] for end in ("min", "max") for name in ("reward", "sampled_reward")
    }
    out = write_run("run", columns)
    analysis = analyse([out])
    test_table, validation_table = tables.held_out_table(analysis), tables.settings_table(analysis)
    assert get_column(test_table, "sampled reward: scored") == ["100%", "75.0%"]
    assert get_column(test_table, "reference reward") == ["1.500", "1.500"]
    assert validation_table.shown()[1][-2:] == ["1.500", "75.0%"]
    assert "reward: scored" not in test_table.shown()[0]
    outputs = [tables.settings_table(analysis, shows_all=True).csv(), *draw_axes(out)]
    assert not re.search("unscored|min/|max/|min-|max-", " ".join(outputs))


def test_run_without_a_reward_is_reported_by_its_nll(write_run):
    page = render_page(write_run("sft", {}))
    assert 'data-status="improved"' in page and "reward" not in re.search("<h2>.*</h2>", page)[0]
    assert re.search(r"3.000 2.000 -1.000 ± \S+ better", strip_tags(get_opening(page)))
