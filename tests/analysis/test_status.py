"""The status and warnings of a verdict, from stored sweeps to text and JSON."""

import json
import math

import numpy as np
import pytest

from raydialog.analysis.answer import headline
from raydialog.analysis.status import VerdictStatus, WarningKind
from raydialog.analysis.summary import as_plain_data, summary
from raydialog.analysis.verdict import analyse
from raydialog.cli.results import report
from raydialog.storage import Location

REWARD = "sampled_reward"
NAN = math.nan


def make_run(trained, start, **columns):
    """Return a trial whose trained and starting models have these test columns or rewards."""
    test, start_test = (
        side if isinstance(side, dict) else {REWARD: side} for side in (trained, start)
    )
    validation = {"step": [0, 10], "nll": [3, 2], REWARD: [0, 1]}
    return validation | {"test": test, "start_test": start_test} | columns


def render(out, by=None):
    """Return the JSON data and terminal text of the sweep in `out`."""
    analysis = analyse([out], by)
    data = json.loads(json.dumps(as_plain_data(analysis), allow_nan=False))
    return data, " ".join(summary(analysis).split())


def get_comparison(data, metric=REWARD):
    (comparison,) = (entry for entry in data["comparisons"] if entry["metric"] == metric)
    return comparison


def get_warning_kinds(data):
    return [warning["kind"] for warning in data["warnings"]]


@pytest.fixture
def render_run(sweep_of):
    return lambda *args, **columns: render(sweep_of({1: [make_run(*args, **columns)]}))


def test_json_has_status_and_warnings(render_run):
    data, text = render_run(1, 0)
    assert data["status"] == data["groups"][0]["status"] == "improved"
    assert get_warning_kinds(data) == ["single_seed", "no_control"]
    assert all(warning["message"] in text for warning in data["warnings"])
    assert render_run(0, 1)[0]["status"] == "worsened"
    assert render_run([0, 1] * 12, [1, 0] * 12)[0]["status"] == "no_clear_change"


def test_losing_low_scores_is_no_gain(render_run):
    data, text = render_run([NAN, NAN, NAN, 3] * 25, [0, 1, 2, 3] * 25)
    comparison = get_comparison(data)
    assert data["status"] == "unscored_responses" and comparison["verdict"] == "none"
    assert (comparison["scored"], comparison["rival_scored"]) == (0.25, 1)
    assert (comparison["difference"], comparison["p"]) == (-0.75, None)
    assert "25% of the trained model's test responses" in text and "against 100%" in text
    assert "Give such responses a score" in text


def test_baseline_without_its_high_scores_is_no_gain(render_run):
    assert render_run([0, 1] * 50, [0, NAN] * 50)[0]["status"] == "unscored_responses"


@pytest.mark.parametrize(("trained", "start"), [(1, NAN), (NAN, 1), (NAN, NAN)])
def test_side_without_scores_is_not_tested(render_run, trained, start):
    data, text = render_run(trained, start)
    assert data["status"] == get_comparison(data)["withheld"] == "unscored_responses"
    assert get_comparison(data)["verdict"] == "none" and "reward fell" not in text


def test_gain_that_holds_in_the_worst_case_matches_the_test_means(sweep_of):
    trained, start = (
        {REWARD: scores, f"unscored/{REWARD}": np.isnan(scores), f"min/{REWARD}": scores}
        for scores in ([NAN] + [3] * 49, [1] * 49 + [NAN])
    )
    out = sweep_of({1: [make_run(trained, start)]})
    (verdict,) = analyse([out]).verdicts
    assert verdict.status is VerdictStatus.IMPROVED
    assert verdict.has_warning(WarningKind.UNSCORED_RESPONSES)
    trained, start = (verdict.best.trials[0].get_test_means(flag)[REWARD] for flag in (False, True))
    assert (trained, start) == pytest.approx((2.96, 1))
    assert verdict.reward_test.difference.mean == pytest.approx(1.96)


def test_responses_that_both_sides_lack_count_for_neither(render_run):
    assert render_run([NAN, NAN, 1] * 20, [NAN, NAN, 0] * 20)[0]["status"] == "improved"
    partial = {f"unscored/{REWARD}": 0.75}
    assert render_run({REWARD: 1} | partial, {REWARD: 0} | partial)[0]["status"] == "improved"


def test_check_and_partner_without_scores_are_not_accusations(render_run):
    trained = {REWARD: 1, "check/c": NAN, "partner/p": NAN}
    data, text = render_run(
        trained, trained | {REWARD: 0}, **{"check/c": [NAN] * 2, "partner/p": [NAN] * 2}
    )
    assert data["status"] == "improved"
    assert get_warning_kinds(data)[:2] == ["unscored_responses", "partner_failed"]
    assert "partner p failed" in text and "gaming" not in text and "exploit" not in text


def test_fallen_check_and_untransferred_gain_are_warnings(render_run):
    trained = {REWARD: 1, "check/c": 0, "partner/p": 0}
    data, text = render_run(
        trained,
        {REWARD: 0, "check/c": 1, "partner/p": 0},
        **{"check/c": [1, 0], "partner/p": [0, 0]},
    )
    assert get_warning_kinds(data)[:2] == ["check_fell", "gain_not_transferred"]
    assert data["warnings"][0]["values"]["difference"] == pytest.approx(-1)
    assert text.count("the check c fell") == text.count("does not carry over") == 1


def test_validation_means_share_one_floor(sweep_of):
    def make_trial(mean, unscored, minimum):
        return {"nll": 2, REWARD: mean, f"unscored/{REWARD}": unscored, f"min/{REWARD}": minimum}

    trials = {1: [make_trial(9, 0.5, 9)], 2: [make_trial(6, 0, 1)], 3: [make_trial(5, 0, 2)]}
    (verdict,) = analyse([sweep_of(trials, select=REWARD)]).verdicts
    scores = [(setting.label, setting.estimate(REWARD).mean) for setting in verdict.ranking]
    assert scores == [("α = 2", 6), ("α = 3", 5), ("α = 1", 5)]


@pytest.mark.parametrize("evidence", [{"scored": [1, 0.5]}, {"failed_scores": [0, 3]}])
def test_format_2_table_that_hides_unscored_responses_is_not_tested(render_run, evidence):
    data, text = render_run(1, 0, **evidence)
    assert data["status"] == "outdated_test_scores" and "own command again" in text
    recorded = {f"unscored/{REWARD}": 0}
    data, _ = render_run({REWARD: 1} | recorded, {REWARD: 0} | recorded, **evidence)
    assert data["status"] == "improved"


def test_two_conversations_give_no_verdict(render_run):
    data, text = render_run([1, 1], [0, 0])
    assert data["status"] == "too_few_conversations" and get_comparison(data)["p"] is None
    assert "only 2 scored conversations" in text
    assert render_run([1] * 6, [0] * 6)[0]["status"] == "improved"


def test_dominant_conversation_gives_no_verdict(render_run):
    pairs = {"pairs": [150] + [1] * 10}
    data, text = render_run({REWARD: [1] + [0] * 10} | pairs, {REWARD: 0} | pairs)
    assert data["status"] == "dominated_test_split" and "94% of the weight" in text


@pytest.mark.parametrize(
    ("record", "status", "remedy"),
    [
        ({"has_ungrouped_rows": True}, "ungrouped_rows", "data.columns.dialogue_id"),
        ({"reward_drift": "0.2 became 0.9"}, "reward_drift", "0.2 became 0.9"),
    ],
)
def test_trial_record_withholds_the_verdict(sweep_of, record, status, remedy):
    data, text = render(sweep_of({1: [make_run(1, 0, **record)]}, select=REWARD))
    assert data["status"] == get_comparison(data)["withheld"] == status
    assert data["winner"] is None and remedy in text and "rose" not in text


@pytest.mark.parametrize(("fraction", "expected"), [(0.9, True), (0.1, False)])
def test_mostly_truncated_responses_are_a_warning(render_run, fraction, expected):
    data, _ = render_run(1, 0, truncated=[0, fraction])
    assert ("truncated_responses" in get_warning_kinds(data)) == expected


def test_start_is_not_tested_against_itself(render_run):
    data, _ = render_run(1, 1, nll=[2, 2.5])
    assert data["status"] == "start_is_best" and data["comparisons"] == []
    assert data["answer"][0].endswith(
        "did not improve on the start. "
        "On validation, the last model has NLL 2.500, against 2.000 at the start."
    )


def test_repeated_words_are_no_gain_in_diversity(render_run):
    data, _ = render_run(1, 0, distinct2=[0.1, 0.3], word_repeats=[0, 0.9])
    assert get_warning_kinds(data)[0] == "degenerate_responses"
    assert get_comparison(data, "distinct2")["verdict"] == "none"
    data, _ = render_run(1, 0, distinct2=[0.1, 0.3], word_repeats=[0, 0.01])
    assert get_comparison(data, "distinct2")["verdict"] == "better"


def test_reference_reward_is_shown_beside_the_result(render_run):
    data, text = render_run({REWARD: 0.4, "reference_reward": 0.5}, 0)
    assert "below_reference_reward" in get_warning_kinds(data)
    assert "0.400 does not exceed the references' own reward of 0.500" in text
    data, text = render_run({REWARD: 0.9, "reference_reward": 0.5}, 0)
    assert "below_reference_reward" not in get_warning_kinds(data)
    assert "reward is 0.900, and the references' own reward is 0.500" in text


def test_run_without_a_reward_is_judged_on_nll(sweep_of):
    data, text = render(sweep_of({0: [{"step": [0, 10], "nll": [3, 2], "start_test": {}}]}))
    assert data["status"] == "improved" and "the NLL improved: NLL -1.000" in text
    assert "reward" not in " ".join(data["answer"]) and "control" not in " ".join(data["answer"])


@pytest.mark.parametrize(
    ("offset", "scale", "expected"), [(1e7, 1, "+0.500"), (0, 1e-9, "+5.00e-10")]
)
def test_extreme_scales_keep_their_difference(render_run, offset, scale, expected):
    data, _ = render_run(offset + scale * np.array([0, 1] * 12), offset)
    assert data["status"] == "improved" and expected in data["answer"][0]
    assert get_comparison(data)["difference"] == pytest.approx(0.5 * scale, abs=0)


def test_float32_rounding_is_no_change(render_run):
    nll = np.linspace(1, 5, 24)
    data, _ = render_run({"nll": nll * (1 - 1e-7)}, {"nll": nll})
    assert get_comparison(data, "nll")["verdict"] == "within noise"


def test_stopped_rivals_are_the_reason_for_no_winner(sweep_of):
    trials = {1: [make_run(1, 0)], 2: [make_run(1, 0, status="stopped")]}
    data, text = render(sweep_of(trials, select=REWARD))
    assert data["status"] == "improved" and "test split has no" not in text
    assert "No winner: the trials to compare were stopped early" in text


def test_interval_that_excludes_zero_without_a_clear_change_gives_its_corrected_p(sweep_of):
    trials = {0: [2, 2, 2], 1: [1.9, 1.92, 1.88]} | {alpha: [2.1, 1.9, 2] for alpha in (2, 3, 4)}
    _, text = render(sweep_of(trials))
    assert "NLL -0.100 ± 0.050 (p = 0.052 after correction for multiple tests)" in text


def test_control_saved_by_nll_keeps_its_model(sweep_of):
    control = {"nll": [2, 3], REWARD: [0, 1], "select": "nll"}
    out = sweep_of({0: [control], 1: [{"nll": [2, 3], REWARD: [0, 2]}]})
    analysis = analyse([out], by=REWARD)
    assert [setting.trials[0].model.step for setting in analysis.settings] == [10, 20]


def test_each_new_ranking_metric_is_a_look(sweep_of, capsys):
    out = sweep_of({1: [make_run(1, 0, bleu2=[1, 2])]}, looks=["first"])
    manifest = (out / "sweep.json").read()
    counts = []
    for by in (None, REWARD, REWARD, "bleu2", "nll"):
        report([str(out)], by=by, as_json=True)
        counts.append(json.loads(capsys.readouterr().out)["looks"])
    assert counts == [1, 2, 2, 3, 3]
    assert (out / "sweep.json").read() == manifest


def test_read_only_sweep_counts_the_current_look(sweep_of, capsys, monkeypatch):
    def refuse_write(self, content):
        raise PermissionError(13, "Permission denied")

    out = sweep_of({1: [make_run(1, 0)]}, looks=["first"])
    monkeypatch.setattr(Location, "write", refuse_write)
    report([str(out)], by=REWARD, as_json=True)
    assert "repeated_looks" in get_warning_kinds(json.loads(capsys.readouterr().out))


def test_every_inconclusive_status_has_a_reason(sweep_of):
    (verdict,) = analyse([sweep_of({1: [make_run(1, 0)]})]).verdicts
    for status in set(VerdictStatus) - {VerdictStatus.NO_BASELINE}:
        vars(verdict)["status"] = status
        assert headline(verdict).startswith("No verdict") != status.is_conclusive


def test_sweep_without_conversation_scores_asks_for_rescoring(sweep_of):
    out = sweep_of({0: [3, 3.1], 1: [2, 2.1]})
    (out / "a1-s0" / "conversations.parquet").delete()
    data, text = render(out)
    assert data["status"] == "missing_test_scores" and "own command again" in text
