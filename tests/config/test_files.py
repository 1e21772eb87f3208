import pytest

from raydialog.config.loading import find_config, read_config
from raydialog.errors import InputError

DEEP = 5000
ALIASES = "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(DEEP))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("seed: " + "[" * DEEP + "]" * DEEP, "nested too deeply", id="lists"),
        pytest.param("{a: " * DEEP + "1" + "}" * DEEP, "nested too deeply", id="groups"),
        pytest.param("? seed" + ".a" * DEEP + "\n: 1", "nested too deeply", id="dotted key"),
        pytest.param(f"a:\n{ALIASES}tuner.draws: *a{DEEP}", "line 4: an alias", id="aliases"),
    ],
)
def test_a_deeply_nested_config_is_refused(tmp_path, text, message):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        read_config(file)


def test_an_alias_may_stand_for_a_value_or_a_list(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("a: &one 1\nb: &two [*one, 2]\nc: *two")
    assert read_config(file) == {"a": "1", "b": ["1", "2"], "c": ["1", "2"]}


def test_a_config_in_the_home_of_an_unknown_user_is_not_found():
    with pytest.raises(InputError, match="neither a file nor a shipped config"):
        find_config("~nobody-here/mine.yaml")
