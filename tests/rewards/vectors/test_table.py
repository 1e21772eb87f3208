import gzip
import logging
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.errors import InputError
from raydialog.rewards.vectors import table as encoded_words
from raydialog.rewards.vectors.files import ngram_buckets
from raydialog.rewards.vectors.table import source_fingerprint, word_vectors

ROWS = "sea 1 2\nsand -3e-1 4.5\nrock 5 6\n"
WORDS = ["sand", "moon", "sea"]
TABLE = np.array([[-0.3, 4.5], [0, 0], [1, 2]], np.float32).tolist()


def load(folder, text, words=WORDS, name="v.txt"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return word_vectors(str(folder / name), words)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return str(path)


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "3 2\n" + ROWS.replace("\n", " \n"),
        "\ufeff3 2\r\n" + ROWS.replace("\n", "\r\n"),
        "\ufeff" + ROWS.replace(" ", "\t").rstrip(),
        "\n" + ROWS.replace("\n", "\n\n"),
        "SEA 9 9\n" + ROWS.replace("sand", "Sand") + "SAND 9 9\nsea 9 9\n",
        "sea shell 9 9\nsea\u00a0bed 9 9\n" + ROWS,
        b"\xe2\x80 9 9\n" + ROWS.encode(),
    ],
)
def test_every_way_of_saving_a_table_gives_the_same_vectors(tmp_path, text):
    vectors = load(tmp_path, text)
    assert vectors.tolist() == TABLE
    assert vectors.any(axis=1).tolist() == [True, False, True]


@given(
    st.dictionaries(
        st.text("aé字1.\u00a0", min_size=1, max_size=4),
        st.lists(st.floats(1, 1e6, width=32), min_size=3, max_size=3),
        min_size=1,
    )
)
def test_any_table_is_read_back_exactly(tmp_path_factory, table):
    text = "".join(f"{word} {' '.join(map(repr, row))}\n" for word, row in table.items())
    vectors = load(tmp_path_factory.mktemp("table"), text, list(table))
    assert vectors.tolist() == list(table.values())


def test_compressed_files(tmp_path):
    assert load(tmp_path, gzip.compress(ROWS.encode()), name="v.GZ").tolist() == TABLE
    archive = zipped(tmp_path / "v.zip", {"v.txt": ROWS, "__MACOSX/._v.txt": "?"})
    assert word_vectors(archive, WORDS).tolist() == TABLE


def test_a_zip_of_several_tables_needs_a_choice(tmp_path):
    archive = zipped(tmp_path / "v.zip", {"a.txt": "sea 0 1\n", "b.txt": ROWS})
    for source in archive, f"{archive}/c.txt":
        with pytest.raises(InputError, match=r"holds a\.txt, b\.txt: choose one"):
            word_vectors(source, WORDS)
    assert word_vectors(f"{archive}/b.txt", WORDS).tolist() == TABLE
    assert source_fingerprint(f"{archive}/a.txt") != source_fingerprint(f"{archive}/b.txt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "", "is empty"),
        ("v.txt", "sea,1,2\n", "line 1: expected a word and its numbers"),
        ("v.txt", ROWS.encode("utf-16"), "in UTF-8"),
        ("v.txt", "rock 1 2\nsea 1\n", "line 2: expected 2 numbers, found 1"),
        ("v.txt", "rock 1 2\nsea 1 2 3\n", "line 2: expected 2 numbers, found 3"),
        ("v.txt", ROWS + "pebble 1", "line 4: expected 2 numbers"),
        ("v.txt", "rock 1 2\nsea 1 nan\n", "line 2: a number is NaN"),
        ("v.txt", "rock 1 2\nsea 1 2,5\n", "line 2: could not convert"),
        ("v.txt", "rock 1 2\n", "covers 0 of 3 words"),
        ("v.gz", gzip.compress(ROWS.encode(), mtime=0)[:-9], "can't read"),
        ("v.zip", ROWS, "can't read"),
        ("v.bin", "1 2\nsea \0\0\0\0\0\0\0\0", "not a fastText model"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path, content, name=name)


def test_coverage_is_told_and_must_be_more_than_a_sliver(tmp_path, caplog):
    load(tmp_path, ROWS)
    with caplog.at_level(logging.INFO):
        word_vectors(str(tmp_path / "v.txt"), WORDS, [5, 2, 3])
    assert "2 of 3 words (66.7%) and 80.0% of the text" in caplog.text
    with pytest.raises(InputError, match=r"2\.0% of the text, which is too little"):
        word_vectors(str(tmp_path / "v.txt"), WORDS, [1, 98, 1])


def test_the_name_glove_means_the_published_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"download https://\S+glove\.6B\.zip and put it in"):
        word_vectors("glove", WORDS)
    (tmp_path / "vectors").mkdir()
    zipped(tmp_path / "vectors/glove.6B.zip", {"glove.6B.50d.txt": "", "glove.6B.300d.txt": ROWS})
    assert word_vectors("glove", WORDS).tolist() == TABLE


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="no such vector file"):
        word_vectors("vectors/absent.vec", WORDS)


@pytest.mark.parametrize(
    "name",
    [
        "glove-100d-top10k.txt.gz",
        "glove.6B.300d.sample.txt.gz",
        "glove.840B.300d.zip",
        "lee_fasttext.vec",
        "nbsp.glove.txt",
        "wiki.en.vec",
    ],
)
def test_real_text_files_match_a_plain_reading(real_data, name, caplog):
    path = real_data / "vectors" / name
    if name.endswith(".zip"):
        content = zipfile.Path(path, "glove.840B.300d.txt").read_bytes()
    else:
        content = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    rows = [line.rstrip(" ").split(" ") for line in content.decode().rstrip("\n").split("\n")]
    expected = {row[0]: row[1:] for row in reversed(rows) if len(row) > 2}
    vectors = word_vectors(str(path), list(expected))
    assert vectors.any(axis=1).all()
    np.testing.assert_array_equal(vectors, np.array(list(expected.values()), np.float32))
    assert ("cut short" in caplog.text) == (name == "wiki.en.vec")


@pytest.mark.parametrize(
    ("arguments", "gensims"),
    [
        (("sea", 3, 6, 2_000_000), [351175, 662610, 499844, 337420, 1889590, 55895]),
        (("né", 1, 2, 1000), [655, 553, 165, 777, 781]),
        (("東京", 3, 6, 2_000_000), [473661, 106169, 163715]),
    ],
)
def test_ngrams_fall_in_the_buckets_that_gensim_gives(arguments, gensims):
    assert list(ngram_buckets(*arguments)) == gensims


def test_a_real_fasttext_model_matches_gensim_on_seen_and_unseen_words(real_data, tmp_path):
    # Each vector's sum and norm, by gensim 4.4, which has no build for this Python.
    gensims = {
        "the": [-1.891962, 1.485813],
        "unheardof": [-1.628073, 1.440464],
        "naïveté": [-1.970339, 1.688983],
        "東京": [-2.317492, 1.77007],
    }
    path = real_data / "vectors/lee_fasttext_new.bin"
    (tmp_path / "m.bin.gz").write_bytes(gzip.compress(path.read_bytes()))
    for source in path, tmp_path / "m.bin.gz":
        found = [[row.sum(), np.linalg.norm(row)] for row in word_vectors(str(source), [*gensims])]
        np.testing.assert_allclose(found, [*gensims.values()], atol=1e-6, rtol=1e-6)
    for size in 30, 5_000, 100_000:
        with pytest.raises(InputError, match="cut short"):
            load(tmp_path, path.read_bytes()[:size], name="cut.bin")


def test_an_encoder_gives_its_last_layer_for_the_word_alone(bert):
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(bert), AutoModel.from_pretrained(bert)
    vectors = word_vectors(bert, ["hotels", "sea", "train", "zebra"])
    assert vectors.any(axis=1).tolist() == [True, True, True, False]
    for row, word in enumerate(["hotels", "sea", "train"]):
        pieces = model(**tokenizer(word, return_tensors="pt")).last_hidden_state[0, 1:-1]
        np.testing.assert_allclose(vectors[row], pieces.mean(0).detach(), atol=1e-5)


def test_a_word_is_encoded_once_unless_the_cache_or_the_encoder_changes(
    bert, save_bert, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAYDIALOG_CACHE", str(tmp_path / "cache"))
    folder = str(shutil.copytree(bert, tmp_path / "bert"))
    asked, encode = [], encoded_words._encode
    monkeypatch.setattr(encoded_words, "_encode", lambda *a: asked.append(a[1]) or encode(*a))
    first = word_vectors(folder, ["sea", "city"])
    assert word_vectors(folder, ["city", "room"])[0].tolist() == first[1].tolist()
    (cached,) = tmp_path.rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:100])
    word_vectors(folder, ["sea"])
    shutil.copytree(save_bert(seed=1), folder, dirs_exist_ok=True)
    assert not np.allclose(word_vectors(folder, ["sea"])[0], first[0])
    assert asked == [["city", "sea"], ["room"], ["sea"], ["sea"]]


def test_a_folder_with_no_model_is_named(tmp_path):
    with pytest.raises(InputError, match="can't load this Hugging Face model"):
        word_vectors(str(tmp_path), WORDS)
