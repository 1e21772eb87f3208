"""Corpora that are generated: the demo's dialogues, and the toy task."""

import random
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

from raydialog.data.example import SPLITS, Dialogue
from raydialog.data.readers.sources import Parts, Source
from raydialog.data.readers.turns import as_dialogue
from raydialog.data.tokenizers.vocabulary import SPECIALS

_SIZES = dict(zip(SPLITS, (560, 60, 60), strict=True))

# Each city has its own hotel, price and sight, so a good reply has to find the city in the context.
CITIES = [
    ("Lisbon", "Blue Tile", 640, "the old tram"),
    ("Oslo", "Pine Lodge", 980, "the fjord"),
    ("Kyoto", "Paper Lantern", 1450, "the temple gardens"),
    ("Cairo", "Desert Rose", 720, "the pyramids"),
    ("Lima", "Golden Condor", 890, "the fish market"),
    ("Naples", "Lemon Tree", 560, "the volcano"),
    ("Dublin", "Green Harp", 610, "the castle"),
    ("Sydney", "Coral Bay", 1800, "the opera house"),
    ("Nairobi", "Acacia Camp", 1150, "the national park"),
    ("Havana", "Palm Court", 830, "the sea wall"),
    ("Prague", "Silver Clock", 480, "the stone bridge"),
    ("Seoul", "Jade Gate", 1320, "the royal palace"),
    ("Vienna", "Grand Waltz", 760, "the concert hall"),
    ("Hanoi", "Lotus Pond", 1040, "the night market"),
    ("Athens", "Olive Grove", 590, "the ancient ruins"),
    ("Quebec", "Maple Inn", 930, "the waterfall"),
]
_VALUES = {
    "origin": "Boston|Denver|Leeds|Madrid|Toronto|Berlin|Austin|Geneva|Seattle|Milan",
    "month": "January|February|March|April|May|June|July|August|September|October|November",
    "party": "two|three|four|five|six|seven",
    "extra": "breakfast|parking|wifi|a pool|a spa|a gym|a balcony|room service",
}
_PHRASES = {
    "hello": "Hi!|Hello.|Good morning.|Hey there,|Good evening.|",
    "wish": "I'd like to book a trip|I need a holiday|we want to travel|I'm planning a getaway"
    "|please find me a package|my family wants to fly",
    "city given": "to {city}",
    "origin given": "from {origin}",
    "month given": "in {month}",
    "party given": "for {party} people",
    "noted": "Great.|Sure.|Of course.|Wonderful!|Happy to help.|Noted, thanks.|All right.||",
    "city?": "Where would you like to go?|Which city do you have in mind?|What's your destination?",
    "origin?": "Where are you leaving from?|Which airport is closest to you?"
    "|From where will you fly to {city}?",
    "month?": "When would you like to travel?|Which month suits you best?"
    "|When do you want to see {city}?",
    "party?": "How many people are going?|How large is your group?"
    "|How many seats do you need from {origin}?",
    "city": "{city}, please.|We have always dreamed of {city}.|I was thinking about {city}.",
    "origin": "From {origin}.|We live near {origin}.|{origin} would be easiest.",
    "month": "Sometime in {month}.|I get time off in {month}.|{month}, if possible.",
    "party": "There are {party} of us.|{party} adults.|We need {party} tickets.",
    "offer": "I can offer the {hotel} in {city} for ${price}.|The {hotel} has rooms in {month}, at"
    " ${price} each.|How about the {hotel}? It costs ${price} with flights from {origin}."
    "|Our best deal for {party} in {city} is the {hotel}, at ${price}.",
    "extra?": "Does it have {extra}?|Is {extra} included?|We can't do without {extra}.",
    "extra": "Yes, the {hotel} comes with {extra}.|You get {extra} at no extra charge."
    "|Good news: {extra} is part of the package.",
    "sight?": "What is there to see?|Is anything interesting nearby?|Any tips for sightseeing?",
    "sight": "Don't miss {sight}.|Most visitors to {city} love {sight}."
    "|The {hotel} is a short walk from {sight}.",
    "yes": "Perfect, book it.|That sounds lovely, I'll take it.|Yes, go ahead and reserve it.",
    "booked": "Done! Enjoy {city}.|I have booked the {hotel} for {party} in {month}."
    "|Your flight from {origin} to {city} is confirmed. Safe travels!",
    "no": "That's too expensive for me.|No thanks, I'll keep looking.|I must ask my partner first.",
    "farewell": "No problem, come back any time.|Sorry I couldn't do better than ${price}."
    "|I understand. I'll hold the {hotel} until tomorrow.",
}
TARGET = "w0"
LONGEST = 10
TOYS = {
    f"toy-{tokens}-{'ideal' if ideal else 'random'}": (tokens, ideal)
    for tokens in (20, 5000)
    for ideal in (True, False)
}

# Multiples of LONGEST, so that each length is equally common and the best mean return is 5.5.
_TOY_SIZES = dict(zip(SPLITS, (1600, 100, 100), strict=True))


def demo_source() -> Source:
    return Source("demo", _read, version="demo", synthetic=True)


def _read(skipped: Counter[str]) -> Parts:
    generator = random.Random(0)
    unique: dict[Dialogue, None] = {}
    while len(unique) < sum(_SIZES.values()):
        unique[as_dialogue(_conversation(generator), skipped)] = None
    dialogues = iter(unique)
    return {name: [next(dialogues) for _ in range(size)] for name, size in _SIZES.items()}


def _conversation(generator: random.Random) -> Iterator[str]:
    facts = dict(zip(("city", "hotel", "price", "sight"), generator.choice(CITIES), strict=True))
    facts |= {slot: generator.choice(values.split("|")) for slot, values in _VALUES.items()}

    def say(*acts: str) -> str:
        phrases = [generator.choice(_PHRASES[act].split("|")) for act in acts]
        return " ".join(filter(None, phrases)).format(**facts)

    slots = ["city", "origin", "month", "party"]
    given = [slot for slot in slots if generator.random() < 0.4]
    yield say("hello", "wish", *(f"{slot} given" for slot in given)) + "."
    for slot in slots:
        if slot not in given:
            yield say("noted", f"{slot}?")
            yield say(slot)
    yield say("offer")
    for topic in generator.sample(["extra", "sight"], generator.randrange(3)):
        yield say(f"{topic}?")
        yield say(topic)
    yield from map(say, ("yes", "booked") if generator.random() < 0.7 else ("no", "farewell"))


def phrase(act: str, generator: random.Random, **facts: str) -> str:
    """One of the ways in which the demo's customers say something."""
    facts |= {slot: generator.choice(values.split("|")) for slot, values in _VALUES.items()}
    return generator.choice(_PHRASES[act].split("|")).format(**facts)


def toy_source(name: str) -> Source:
    return Source(name, partial(_read_toy, *TOYS[name]), version=name, synthetic=True)


def _read_toy(tokens: int, ideal: bool, skipped: Counter[str]) -> Parts:
    """Make the toy corpus. `tokens` counts the special ones, as a policy can choose those."""
    generator = random.Random(0)
    words = [f"w{number}" for number in range(tokens - len(SPECIALS))]
    # Dealt, not drawn, so that the training contexts have every word.
    deck = cycle(generator.sample(words, len(words)))

    def turns(length: int) -> list[str]:
        reference = [TARGET] * length if ideal else generator.choices(words, k=length)
        return [" ".join(islice(deck, length)), " ".join(reference)]

    return {
        name: [as_dialogue(turns(1 + number % LONGEST), skipped) for number in range(size)]
        for name, size in _TOY_SIZES.items()
    }
