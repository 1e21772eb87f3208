import json

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare

WORDS = [
    "the",
    "a",
    "to",
    "is",
    "in",
    "we",
    "you",
    "it",
    "hotel",
    "train",
    "ticket",
    "room",
    "trip",
    "beach",
    "city",
    "cheap",
    "late",
    "early",
    "book",
    "leaves",
    "costs",
    "want",
    "have",
    "near",
    "please",
    "thanks",
    "where",
    "when",
    "monday",
    "friday",
    "sea",
    ".",
    "?",
    ",",
]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "dialogues.jsonl"
    with path.open("w") as file:
        for number in range(60):
            place, day = WORDS[8 + number % 7], WORDS[28 + number % 2]
            texts = [f"when is the {place} {number} ?", f"the {place} leaves {day} , {number} ."]
            turns = [
                {"speaker": s, "text": t} for s, t in zip(["user", "system"], texts, strict=True)
            ]
            print(json.dumps({"turns": turns}), file=file)
    return prepare(DataSettings(path=str(path)))


@pytest.fixture(scope="session")
def save_bert(tmp_path_factory):
    """Saves a small BERT with random weights and gives its folder."""
    import torch
    import transformers

    def save(kind="BertModel", seed=0, **options):
        folder = tmp_path_factory.mktemp("bert")
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        config = transformers.BertConfig(
            vocab_size=len(pieces),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=64,
            initializer_range=0.2,
            **options,
        )
        torch.manual_seed(seed)
        getattr(transformers, kind)(config).save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def bert(save_bert):
    return save_bert()


@pytest.fixture(scope="session")
def sentences():
    """Forty texts of many lengths, one of them past the small BERT's window."""
    return [" ".join((WORDS * 4)[start : start + start % 19 + 1]) for start in range(39)] + [
        " ".join(WORDS * 3)
    ]
