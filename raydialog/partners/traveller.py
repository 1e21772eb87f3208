"""The demo's partner: a scripted customer of the synthetic corpus's travel agency."""

import random
from collections.abc import Sequence

from raydialog.data.corpora.synthetic import CITIES, phrase
from raydialog.data.example import Example
from raydialog.data.words import words
from raydialog.partners.partner import Partner
from raydialog.partners.turn import Turn

_HOTELS = {city: hotel.lower() for city, hotel, _, _ in CITIES}
_QUESTIONS = {
    "origin": {"leaving", "airport", "fly"},
    "month": {"when", "month"},
    "party": {"many", "large"},
    "city": {"where", "city", "destination"},
}
COST_OF_A_TURN = 0.2


class Traveller(Partner):
    """Books as soon as it is offered the hotel in its city, and has little patience for questions.

    The logged agents ask for four facts first, though only the city decides the hotel.
    """

    def answer(self, conversations: Sequence[Example], seed: int) -> list[Turn]:
        return [_answer(each, random.Random(f"{seed} {n}")) for n, each in enumerate(conversations)]


def _answer(conversation: Example, rng: random.Random) -> Turn:
    told = " ".join(turn.content for turn in conversation.messages if turn.role == "user")
    reply = conversation.messages[-1].content.lower()
    city = next((city for city in _HOTELS if city in told), None)
    offered = [hotel for hotel in _HOTELS.values() if hotel in reply]
    if city and offered == [_HOTELS[city]]:
        return Turn(phrase("yes", rng), reward=1.0, done=True, notes={"booked": 1})
    if offered:
        return Turn("That isn't where I want to go.", done=True, notes={"booked": 0})
    asked = next((slot for slot, cues in _QUESTIONS.items() if cues & set(words(reply))), None)
    text = phrase(asked, rng, city=city or rng.choice(list(_HOTELS))) if asked else "Sorry?"
    return Turn(text, reward=-COST_OF_A_TURN, notes={"booked": 0})
