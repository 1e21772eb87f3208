"""A person's game of Deal or No Deal against a trained model."""

import random
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from raydialog.data.corpora.dealornodeal import END_OF_TALK, ITEMS, instructions
from raydialog.data.example import Message
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.partners.negotiation.partner import load_head, outcome

DONE = "/done"


def new_scenario(rng: random.Random) -> dict[str, Sequence[int]]:
    """Five to seven items, worth 10 to each side. Each matters to someone, and one to both."""
    while True:
        counts = [rng.randint(1, 4) for _ in ITEMS]
        options = [v for v in product(range(11), repeat=len(ITEMS)) if np.dot(counts, v) == 10]
        if 5 <= sum(counts) <= 7 and options:
            values, others = rng.choice(options), rng.choice(options)
            if np.add(values, others).all() and np.dot(values, others):
                return {"counts": counts, "values": values, "partner_values": others}


def bargain(
    reply: Callable[[Sequence[Message]], str],
    head: bytes,
    tokenizer: Tokenizer,
    rng: random.Random,
    ask: Callable[[str], str],
    tell: Callable[[str], None],
) -> None:
    """Play one game. `reply` is the model's, and `ask` and `tell` talk to the person."""
    scenario = new_scenario(rng)
    counts, turns = scenario["counts"], [instructions(scenario["counts"], scenario["values"])]
    worth = zip(counts, ITEMS, scenario["partner_values"], strict=True)
    tell("To divide: " + "; ".join(f"{n} x {item}, each worth {v} to you" for n, item, v in worth))
    tell(f"The model has values of its own. Agree on a split, and then type {DONE}.")
    while END_OF_TALK not in turns[-1].content:
        text = ask("you> ")
        turns.append(Message("user", END_OF_TALK if text == DONE else text))
        if text != DONE:
            turns.append(Message("assistant", reply(turns)))
            tell("bot> " + turns[-1].content.replace(END_OF_TALK, "(ends the talk)"))
    taken: list[int] = []
    while len(taken) != len(ITEMS) or (np.array(taken) > counts).any():
        answer = ask("How many books, hats and balls do you take? For example, 1 0 1: ")
        taken = [int(word) for word in answer.replace(",", " ").split() if word.isdecimal()][:4]
    (share,) = load_head(head, tokenizer.size).shares(tokenizer, [turns], [counts])
    score, notes = outcome(scenario, share, taken)
    claimed = ", ".join(f"{n} x {item}" for n, item in zip(share or (), ITEMS, strict=False))
    tell(f"The model takes {claimed}." if share else "The model says that there was no deal.")
    result = f"You score {notes['partner_score']:g}, and it scores {score:g}"
    tell(f"{result}." if notes["agreed"] else "That makes no deal, so you both score 0.")
