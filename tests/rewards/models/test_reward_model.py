import datasets
import pytest
import torch
import transformers
import trl

from raydialog.config.rewards import ClassifierSettings
from raydialog.data.example import Example
from raydialog.data.readers.turns import as_messages
from raydialog.rewards.models.reward_model import ConversationTokenizer, RewardModelReward
from raydialog.rewards.models.scoring import ClassifierReward
from tests.tiny_pretrained import chat_tokenizer, save_tiny

ROLES = ("user", "assistant", "user")
CHAT = [{"role": role, "content": f"w{number} w7"} for number, role in enumerate(ROLES)]


@pytest.mark.parametrize("is_text", [False, True])
def test_a_model_from_trl_gets_the_scores_that_it_has_there(tmp_path, is_text):
    def reply(text):
        return " " + text if is_text else [{"role": "assistant", "content": text}]

    prompt, replies = "w1 w2" if is_text else CHAT, ["w3", "w4 w5 w6"]
    rows = [{"prompt": prompt, "chosen": reply(text), "rejected": reply("w9")} for text in replies]
    base = save_tiny(tmp_path / "base", "llama", chat_tokenizer(), max_position_embeddings=256)
    options = {
        "max_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
    }
    trainer = trl.RewardTrainer(
        base,
        trl.RewardConfig(str(tmp_path), **options),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.train()
    trainer.save_model(folder := str(tmp_path / "saved"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = torch.cat(
        [model(torch.tensor([ids])).logits[0] for ids in trainer.train_dataset["chosen_ids"]]
    )

    examples = [Example(as_messages(prompt), is_text=is_text)] * 2
    assert RewardModelReward(folder)(examples, replies) == pytest.approx(
        expected.tolist(), abs=1e-5
    )
    as_classifier = ClassifierReward(ClassifierSettings(model=folder, pair_with="context"))
    assert as_classifier(examples, replies) == pytest.approx(expected.sigmoid().tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("reply", "before", "after"),
    [
        ("", "[CLS] a b c d [SEP]", "[SEP]"),
        ("d c b", "[CLS] c d [SEP]", "d c b [SEP]"),
        ("a a a a b c d", "[CLS] c d [SEP]", "b c d [SEP]"),
    ],
)
def test_an_encoder_reads_the_reply_as_a_second_text_and_loses_the_oldest(reply, before, after):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})
    tokenize = ConversationTokenizer(tokenizer, transformers.BertConfig(max_position_embeddings=8))
    tokens = tokenize(Example(as_messages("a b c d")), reply)
    assert [pieces[token] for token in tokens] == f"{before} {after}".split()
    assert tokens.types == (0,) * len(before.split()) + (1,) * len(after.split())
