"""What the report's words and metrics mean, for a reader who has not seen the manual."""

import re

_TERMS = {
    "α": "The weight of the reward in the training loss (loss.alpha).",
    "control": "A model trained without the reward, at α = 0.",
    "seed": "One run of a setting. Runs differ in nothing but their random numbers.",
    "validation": "Held-out conversations that choose the model. Others, the test split, judge it.",
    "±": "A 95% interval: how far off the figure may be by luck.",
    "corrected p": "How often luck alone gives a gap so large, allowing for all that was tried.",
}

# A name that ends in a slash stands for every column that begins so, and {} for the rest of it.
_MEANINGS = {
    "sampled_reward": "Mean reward of replies sampled as in training",
    "reward": "Mean reward of the model's likeliest (greedy) replies",
    "reward/": "The reward's part {}, on the likeliest replies",
    "check/": "The check {}: a second reward, never trained on",
    "partner/": "The reward with {}, a partner that training never met",
    "note/": "The mean of what the partner noted as {}",
    "nll": "How surprised the model is by the data's own replies",
    "bleu": "Overlap with the data's own replies, in runs of up to four words",
    "bleu2": "Overlap with the data's own replies, in words and pairs of words",
    "distinct1": "Variety: the share of words that are not repeats",
    "distinct2": "Variety: the share of word pairs that are not repeats",
    "distinct_responses": "Variety: the share of replies that are not repeats",
    "unseen_bigrams": "The share of word pairs that no training reply has",
    "word_repeats": "The share of word pairs that are one word twice",
    "length": "Words in a reply",
    "turns": "The model's replies in a conversation",
    "kl": "How far training replies are from the frozen reference model, in nats a token",
    "reply_kl": "How far the model has moved from its start, in nats a reply",
    "truncated": "The fraction of sampled replies that reached data.max_response",
    "saturation": "The epoch at which distinct-2 nears the highest level of any setting",
}

STEP_METRICS = {
    "reward": ("training reward", "Mean reward of the replies sampled for a step"),
    "reward/": ("training reward: {}", "The reward's part {}"),
    "kl": ("KL", "Distance from the frozen reference model, in nats a token"),
    "entropy": ("entropy", "How undecided the model is. Near 0, it has stopped exploring"),
    "length": ("reply length", "Tokens in a sampled reply"),
    "reward_std": ("spread of the reward", "The standard deviation of a step's rewards"),
    "frac_reward_zero_std": (
        "groups with equal rewards",
        "The share of prompts whose replies all scored alike, and so taught nothing",
    ),
    "truncated": ("replies cut short", "The share that reached the length limit"),
    "clip_ratio": ("tokens clipped", "The share whose update PPO's clipping held back"),
    "loss": ("loss", "All of the loss's terms, weighted"),
    "policy_loss": ("policy loss", "The policy-gradient term"),
    "mle_loss": ("MLE loss", "The NLL of the data's own replies"),
    "critic_loss": ("critic loss", "The critic's error in predicting the reward"),
    "grad_norm": ("gradient norm", "The size of the gradient, before any clipping"),
    "learning_rate": ("learning rate", "As its schedule set it"),
    "seconds": ("seconds a step", "Wall-clock time, without evaluations"),
}
"""The title and meaning of each column of steps.parquet that is drawn, in the order of drawing."""


def kind_of(column: str) -> str:
    """The key of a column in these tables: "check/" for "check/polite"."""
    return "".join(column.partition("/")[:2])


def meaning(metric: str) -> str:
    return _MEANINGS.get(kind_of(metric), "").format(metric.partition("/")[2])


def step_title_and_meaning(column: str) -> tuple[str, str]:
    title, text = (each.format(column.partition("/")[2]) for each in STEP_METRICS[kind_of(column)])
    return title, text


def terms_in(text: str) -> dict[str, str]:
    """The terms that a text uses, each with its meaning."""
    return {term: said for term, said in _TERMS.items() if re.search(rf"(?<!\w){term}", text)}
