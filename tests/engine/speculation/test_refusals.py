"""A draft that cannot serve its target is one line at start, never a slow or wrong server."""

import numpy as np
import pytest

from engine import EngineSettings, StartupError, plan
from engine.files.blocks import I64
from testkit.models import drafts
from testkit.models.llama import _vocabulary, write_llama


def dflash_2(**sizes):
    return drafts.DFLASH2 | {"dflash_config": drafts.DFLASH2["dflash_config"] | sizes}


def refusal(target, draft, **settings):
    with pytest.raises(StartupError) as caught:
        plan(EngineSettings(model=str(target), draft=str(draft), device="cpu", **settings))
    [line] = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_size": 96}, "the width is 96 in the draft, and 64 in the target"),
        ({"vocab_size": 300}, "vocabulary is 300 in the draft, and 272 in the target"),
        ({"num_target_layers": 64}, "is 64 in the draft, and 2 in the target"),
        ({"dflash_config": {"mask_token_id": 272, "target_layer_ids": [0]}}, "272 in the draft, and ids end at 271"),
        (
            {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 2]}},
            "[0, 2] in the draft, and layers end at 1",
        ),
    ],
)
def test_a_block_draft_for_another_target_names_both_files_and_the_values(files, tmp_path, changes, complaint):
    line = refusal(files["dense"], drafts.write_checkpoint(tmp_path / "other", drafts.TINY | changes))
    assert complaint in line and "other is not a draft for" in line and "dense.gguf" in line


def test_a_small_model_must_have_the_same_tokens(files, tmp_path):
    longer = write_llama(tmp_path / "longer.gguf", metadata=_vocabulary([b"extra"]))
    assert "is 273 in the draft, and 272 in the target" in refusal(files["dense"], longer)
    tokens = [*_vocabulary()["tokenizer.ggml.tokens"][:-1], "other"]
    other = write_llama(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    assert "token 271 is 'other' in the draft, and 'ing' in the target" in refusal(files["dense"], other)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"selector_rank": 256, "selector_top_k": 16}, "tensor selector_hidden.weight is missing"),
        ({"conv_kernel_size": 2, "conv_group_size": 16}, "tensor blk.0.attn_conv_proj.weight is missing"),
        (dflash_2(selector_top_k=33), "selector_top_k is 33, over the limit of 32"),
        (dflash_2(selector_top_k=None), "selector_top_k' is missing"),
        (dflash_2(conv_group_size=24), "conv_group_size is 24, which does not divide 64"),
        (drafts.DSPARK | drafts.DFLASH2, "both a Markov head and a selector"),
        ({"draft_vocab_size": 7}, "its vocabulary has 7 tokens"),
        ({"input_embedding_scale": -2.0}, "embedding_scale is -2.0"),
        ({"block_size": 1}, "a block of 1"),
        ({"sliding_window": 4}, "window of 4"),
        ({"layer_types": ["sliding_attention"]}, "for each layer"),
        ({"block_size": "8"}, "block_size"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(files, tmp_path, changes, complaint):
    assert complaint in refusal(files["dense"], drafts.write_checkpoint(tmp_path / "draft", drafts.TINY | changes))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"d2t": np.full(100, 173)}, "not from 0 to 271"),
        ({"d2t": np.full(100, -1)}, "not from 0 to 271"),
        ({"d2t": np.arange(100) % 2}, "the same token twice"),
        ({"d2t": np.zeros(273, int)}, "must be 1 to 272 integers"),
        ({"d2t": np.zeros(100, np.float32)}, "'d2t' is 'F32'"),
        ({"d2t": np.zeros(99, np.int32)}, "output.weight has shape [100, 64], but the metadata calls for [99, 64]"),
    ],
)
def test_a_bad_table_of_a_reduced_vocabulary_is_refused(files, tmp_path, changes, complaint):
    config = drafts.TINY | drafts.REDUCED
    draft = drafts.write_checkpoint(tmp_path / "draft", config, drafts.random_draft(config) | changes)
    assert complaint in refusal(files["dense"], draft)


def test_a_table_of_integers_is_not_taken_for_a_weight(files, tmp_path):
    weights = drafts.random_draft(drafts.TINY) | {"norm.weight": (np.zeros(8 * 64, np.uint8), I64)}
    draft = drafts.write_draft_gguf(tmp_path / "draft.gguf", drafts.TINY, "dflash", weights)
    assert "is I64, but must be a type for weights" in refusal(files["dense"], draft)


@pytest.mark.parametrize(
    ("tensor", "complaint"), [("candidate_selector.weight", "unknown tensor"), ("d2t.weight", "d2t is F32")]
)
def test_a_tensor_that_would_change_the_math_is_not_ignored(files, tmp_path, tensor, complaint):
    weights = drafts.random_draft(drafts.TINY) | {tensor: np.ones(4)}
    assert complaint in refusal(
        files["dense"], drafts.write_draft_gguf(tmp_path / "draft.gguf", drafts.TINY, "dflash", weights)
    )


def test_other_mistakes(files, tmp_path):
    assert "this has none" in refusal(files["dense"], "mtp")
    assert "no such file" in refusal(files["dense"], tmp_path / "missing.gguf")
    assert "name different devices" in refusal(files["dense"], files["small"], draft_device="cpu", draft_gpu=1)
    assert "is neither" in refusal(files["dense"], files["small"], draft_window=64)
    for key, value, complaint in [
        ("embedding_scale", -8.0, "embedding_scale"),
        ("log_snr_conditioning", True, "log_snr"),
    ]:
        odd = drafts.write_draft_gguf(tmp_path / "odd.gguf", drafts.TINY, "dflash", metadata={f"dflash.{key}": value})
        assert complaint in refusal(files["dense"], odd)
    weights = drafts.write_checkpoint(tmp_path / "short", drafts.TINY) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cut short" in refusal(files["dense"], weights)
