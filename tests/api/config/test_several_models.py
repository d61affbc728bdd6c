"""How several models are named, and which settings each gets."""

import pytest

from engine import name_of
from tests.api.config.test_configuration import complaint, parse


def models(line):
    configuration = parse(line)
    return {name_of(each): each for each in (configuration.settings, *configuration.others)}


def test_flags_are_every_models_except_those_that_suit_only_one():
    served = models("a.gguf -m b.gguf --model hf:c/d --alias main --draft small.gguf --max-ctx 8K")
    assert list(served) == ["main", "b", "c/d"]
    assert [each.max_ctx for each in served.values()] == [8192] * 3
    assert [each.draft for each in served.values()] == ["small.gguf", "auto", "auto"]


def test_a_models_table_overrides_the_flags_and_the_top_level(tmp_path):
    (file := tmp_path / "parkade.toml").write_text(
        """
        temp = 0.5
        [models.coder]
        model = "big.gguf"
        ctx-size = "64K"
        draft = "small.gguf"
        chat_template_kwargs = { enable_thinking = false }
        [models."qwen3.5"]
        model = "hf:a/b"
        """
    )
    coder, qwen = (served := models(f"--config {file} --max-ctx 100")).values()
    assert list(served) == ["coder", "qwen3.5"]
    assert (coder.model, coder.draft, coder.max_ctx) == (
        str(tmp_path / "big.gguf"),
        str(tmp_path / "small.gguf"),
        2**16,
    )
    assert (coder.chat_template_kwargs, qwen.chat_template_kwargs) == ({"enable_thinking": False}, {})
    assert (qwen.model, qwen.max_ctx, qwen.temp, coder.temp) == ("hf:a/b", 100, 0.5, 0.5)
    assert list(models(f"first.gguf --config {file}")) == ["first", "coder", "qwen3.5"]


def test_a_folder_adds_each_of_its_models_once(tmp_path):
    (tmp_path / "big").mkdir()
    for name in ("b", "a", "mmproj-a", "big/c-00001-of-00002", "big/c-00002-of-00002"):
        (tmp_path / f"{name}.gguf").touch()
    served = models(f"{tmp_path}/b.gguf --models-dir {tmp_path}")
    assert [(name, each.is_optional) for name, each in served.items()] == [("b", False), ("a", True), ("c", True)]
    assert "is not a folder" in complaint(f"--models-dir {tmp_path}/a.gguf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[models.a]\nmodel = "a"\nport = 1', "[models.a]: port is for the whole server"),
        ("[models.a]\nmax_ctx = 1", "[models.a]: name its one model"),
        ('[models.a]\nmodel = "a"\nmax_ctx = "lots"', "[models.a]: key 'max_ctx': expected"),
        ('[models.qwen3.5]\nmodel = "a"', 'needs quotes, as in [models."qwen3.5"]'),
        ('[[models]]\nmodel = "a"', "give each model a table of its own"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, content, message):
    (file := tmp_path / "parkade.toml").write_text(content)
    assert message in complaint(f"--config {file}")
