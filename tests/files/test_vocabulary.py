import pytest
from gguf import TokenType

from engine.files import ModelFile, locate
from tests.files.checkpoints import BYTE_LEVEL, TOKENIZER, write_checkpoint
from tests.files.probes import refusal
from tests.support.models import CHATML

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
BOS_FIRST = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}
SENTENCEPIECE = {
    "added_tokens": [{"id": id, "content": text, "special": True} for id, text in enumerate(["<unk>", "<s>", "</s>"])],
    "pre_tokenizer": None,
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "unk_token": "<unk>",
        "vocab": {f"<0x{byte:02X}>": byte + 3 for byte in range(256)}
        | {token: id for id, token in enumerate(["▁", "a", "b", "▁ab", "▁a", "ab"], 259)},
        "merges": ["a b", "▁ a", "▁ ab", "▁a b"],
    },
}


def converted(folder, **changes):
    write_checkpoint(folder, **changes)
    metadata = ModelFile(locate(str(folder))).metadata
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def test_byte_level_tokens_arrive_padded_to_the_embeddings(folder):
    keys = converted(folder)
    assert (keys["model"], keys["pre"], keys["merges"]) == ("gpt2", "smollm", ["h e", "Ġ he"])
    assert len(keys["tokens"]) == len(keys["token_type"]) == 272
    assert list(zip(keys["tokens"], keys["token_type"], strict=True))[257:262] == [
        ("Ġhe", TokenType.NORMAL),
        ("<|im_start|>", TokenType.CONTROL),
        ("<|im_end|>", TokenType.CONTROL),
        ("<think>", TokenType.USER_DEFINED),
        ("[PAD261]", TokenType.UNUSED),
    ]
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (258, 259, False)
    assert keys["chat_template"] == CHATML
    assert not {"eot_token_id", "normalizer.nfc"} & set(keys)


@pytest.mark.parametrize(
    ("pre", "pre_tokenizer"),
    [
        ("gpt-2", BYTE_LEVEL),
        ("llama-bpe", split_by(LLAMA3_PATTERN)),
        ("qwen2", split_by(QWEN2_PATTERN)),
        ("qwen35", split_by(QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}"))),
    ],
)
def test_the_split_is_recognised(folder, pre, pre_tokenizer):
    assert converted(folder, tokenizer={"pre_tokenizer": pre_tokenizer})["pre"] == pre


def test_nfc_is_recorded(folder):
    assert converted(folder, tokenizer={"normalizer": {"type": "NFC"}})["normalizer.nfc"] is True


@pytest.mark.parametrize(
    ("steps", "space_prefix"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]}}, True),
        ({"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}, False),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"}}, True),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "never"}}, False),
    ],
)
def test_sentencepiece_scores_follow_the_merges(folder, steps, space_prefix):
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    keys = converted(folder, tokenizer=SENTENCEPIECE | steps, files={"tokenizer_config.json": settings})
    score = dict(zip(keys["tokens"], keys["scores"], strict=True))
    assert score["ab"] > score["▁a"] > score["▁ab"] > score["a"]
    assert (keys["model"], keys["add_space_prefix"]) == ("llama", space_prefix)
    assert list(keys["token_type"][:4]) == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.BYTE]
    assert (keys["unknown_token_id"], keys["bos_token_id"], keys["eos_token_id"]) == (0, 1, 2)


@pytest.mark.parametrize(("settings", "adds_bos"), [({}, True), ({"add_bos_token": False}, False)])
def test_bos_follows_the_post_processor_unless_the_settings_say(folder, settings, adds_bos):
    tokenizer = {"post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, BOS_FIRST]}}
    assert (
        converted(folder, tokenizer=tokenizer, files={"tokenizer_config.json": settings})["add_bos_token"] is adds_bos
    )


def test_ids_come_from_the_config_when_the_tokenizer_names_none(folder):
    keys = converted(folder, files={"tokenizer_config.json": None})
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (258, 259)
    assert "chat_template" not in keys


def test_further_ends_of_a_reply_are_kept(folder):
    keys = converted(folder, files={"generation_config.json": {"eos_token_id": [260, 259, 9999, 258]}})
    assert (keys["eos_token_id"], keys["eot_token_id"], keys["eom_token_id"]) == (259, 260, 258)


def test_a_template_file_beats_the_settings(folder):
    assert converted(folder, files={"chat_template.jinja": "{{ x }}\n"})["chat_template"] == "{{ x }}\n"


def test_named_templates_are_kept(folder):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    keys = converted(folder, files={"tokenizer_config.json": {"chat_template": templates}})
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("plain", "tools")


REFUSED = {
    "it splits text by ['\\\\w+']": {"pre_tokenizer": split_by(r"\w+")},
    "its 'Lowercase' step": {"normalizer": {"type": "Lowercase"}},
    "its 'ByteLevel' step": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
    "it is neither byte-level BPE nor SentencePiece": {"pre_tokenizer": None},
    "a 'Unigram' tokenizer": {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}},
    "it has no merges": {"model": TOKENIZER["model"] | {"merges": []}},
    "token '<pad>' has id 272": {"added_tokens": [{"id": 272, "content": "<pad>"}]},
}


@pytest.mark.parametrize("defect", REFUSED)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused(folder, defect):
    write_checkpoint(folder, tokenizer=REFUSED[defect])
    assert f"tokenizer.json: {defect}" in refusal(locate, str(folder))
