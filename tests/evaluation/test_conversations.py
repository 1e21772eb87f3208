import numpy as np
import pytest
from scipy import stats

from raydialog.analysis.score_tables import get_unit_values, get_unit_weights
from raydialog.analysis.statistics import run_t_test
from raydialog.evaluation.conversations import by_conversation, overall
from raydialog.evaluation.metrics import SET_METRICS, text_metrics


def pairs_of(seed, conversations=30):
    """Each pair's conversation, tokens, summed NLL, response and reference."""
    rng = np.random.default_rng(seed)
    numbers = np.arange(conversations).repeat(rng.integers(1, 6, conversations))
    texts = [
        rng.choice(list("abcdefgh"), rng.integers(9)).tolist() for _ in range(2 * len(numbers))
    ]
    tokens = rng.integers(1, 20, len(numbers))
    nll = tokens * (rng.normal(3, 1, conversations)[numbers] + rng.normal(0, 0.3, len(numbers)))
    return numbers, tokens, nll, texts[::2], texts[1::2]


def table_of(numbers, tokens, nll, responses, references):
    return by_conversation(numbers, tokens, {"nll": nll}, responses, references, {("a", "b")})


@pytest.mark.parametrize("conversations", [1, 2, 45])
def test_the_conversations_add_up_to_the_whole_split_s_metrics(conversations):
    _, tokens, nll, responses, references = pairs = pairs_of(0, conversations)
    expected = {
        "nll": nll.sum() / tokens.sum(),
        **text_metrics(responses, references, {("a", "b")}),
    }
    assert overall(table_of(*pairs)) == pytest.approx(expected)


@pytest.mark.parametrize("metric", SET_METRICS)
def test_a_set_metric_has_the_variance_of_the_plain_jackknife(metric):
    numbers, _, _, responses, references = pairs = pairs_of(1, 45)
    rests = [np.flatnonzero(numbers % 20 != block) for block in range(20)]
    plain = [
        text_metrics([responses[n] for n in rest], [references[n] for n in rest], {("a", "b")})
        for rest in rests
    ]
    expected = 19 * np.var([metrics[metric] for metrics in plain])
    pseudo_values = get_unit_values(table_of(*pairs), metric, floor=np.nan)
    assert pseudo_values.var(ddof=1) / 20 == pytest.approx(expected)


def test_the_standard_error_is_that_of_drawing_other_conversations():
    tables = [table_of(*pairs_of(seed)) for seed in range(150)]
    weights = [get_unit_weights(table, "nll") for table in tables]
    margins = [
        run_t_test(table["nll"][None], weight / weight.sum())[0]
        for table, weight in zip(tables, weights, strict=True)
    ]
    deviation = np.std([overall(table)["nll"] for table in tables])
    assert np.mean(margins) / stats.t.ppf(0.975, 29) == pytest.approx(deviation, rel=0.15)
