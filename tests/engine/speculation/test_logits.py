"""A wrong draft changes no text, only the speed. So drafts are checked on their logits. `-s` shows the errors."""

import json
from functools import partial
from itertools import product

import numpy as np
import pytest

from engine.backends.oracle import OracleDevice
from engine.files.convert.safetensors import read_tensors
from engine.speculation.block import BlockProposer
from testkit.drafting import Coach, Rig
from testkit.models import drafts
from testkit.models.llama import write_gguf, write_llama
from testkit.models.qwen import write_qwen
from tests.engine.speculation.plain_drafts import dflash2_scores, dspark_logits, mtp_logits
from tests.engine.speculation.watching import UnroundedOracle, first_proposal

MASKS = ("draft", "draft_swa", "draft_swa_noncausal")
PROMPT = range(20, 90)


@pytest.fixture(scope="module")
def outside(shared):
    return shared / "vectors/dflash"


def checkpoint_of(folder):
    weights = {
        name: np.concatenate(list(each.slices())) for name, each in read_tensors(folder, ["model.safetensors"]).items()
    }
    return json.loads((folder / "config.json").read_text()), weights


def in_f32(folder, tmp_path):
    """A copy of the checkpoint that is not quantised as it loads."""
    return drafts.write_checkpoint(tmp_path / "f32", *checkpoint_of(folder))


@pytest.fixture(scope="module")
def outside_target(outside, tmp_path_factory):
    """It has no tokenizer, and so cannot go through the converter."""
    config, weights = checkpoint_of(outside / "target")
    config |= {"block_size": 0, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
    settings = {
        key.replace("dflash.", "qwen3.", 1): value for key, value in drafts.gguf_metadata(config, "dflash").items()
    }
    tensors = {
        "token_embd.weight": weights.pop("model.embed_tokens.weight"),
        "output.weight": weights.pop("lm_head.weight"),
    }
    tensors |= {drafts.gguf_name(name.removeprefix("model."), "dflash"): value for name, value in weights.items()}
    settings |= {"general.architecture": "qwen3", "qwen3.context_length": 512}
    return write_gguf(tmp_path_factory.mktemp("outside") / "target.gguf", settings, tensors)


def error_of_blocks(outside, target, draft, mask, device, **settings):
    """The second block comes after three accepted tokens."""
    vectors = np.load(outside / "vectors.npz")
    truth = vectors["greedy_ids"][19:].tolist()
    coach = partial(Coach, truth_of=lambda job: truth, vocabulary=512, right_levels=3)
    with Rig(target, device, draft=str(draft), coach=coach, **settings) as rig:
        seen, job = rig.watch_draft(), rig.submit(vectors["input_ids"].tolist(), 16)
        rig.finish()
    assert job.output == truth[:16]
    error = max(
        np.abs(seen[vectors[f"block{n}_start"] + 1][0] - vectors[f"{mask}_block{n}_logits"]).max() for n in (1, 2)
    )
    print(f"{error:.1e}")
    return error


@pytest.mark.parametrize(  # Only llama.cpp's naming has a way to say that a window is two-sided.
    ("mask", "naming"), [*product(MASKS[:2], [None, *drafts.NAMINGS]), (MASKS[2], None), (MASKS[2], "dflash")]
)
def test_dflash_matches_its_authors_logits(outside, outside_target, tmp_path, mask, naming):
    draft, (config, weights) = in_f32(outside / mask, tmp_path), checkpoint_of(outside / mask)
    if naming:
        aligned = {"dspark.dspark.sample_from_anchor": False} if naming == "dspark" else {}
        draft = drafts.write_draft_gguf(tmp_path / "draft.gguf", config, naming, weights, aligned)
    assert error_of_blocks(outside, outside_target, draft, mask, UnroundedOracle()) < 1e-4


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("mask", MASKS)
def test_the_backends_differ_from_them_only_by_their_f16_cache(
    request, outside, outside_target, tmp_path, mask, backend
):
    draft, device = in_f32(outside / mask, tmp_path), request.getfixturevalue(backend)
    rounding = error_of_blocks(outside, outside_target, draft, mask, OracleDevice())
    assert error_of_blocks(outside, outside_target, draft, mask, device) < 3 * rounding < 0.05


def test_a_wrong_base_and_a_missing_window_can_be_corrected(outside, outside_target, tmp_path):
    config, weights = checkpoint_of(outside / "draft")
    naming = "qwen35-dflash-draft"
    draft = drafts.write_draft_gguf(tmp_path / "old.gguf", config, naming, weights, {f"{naming}.rope.freq_base": 1e6})
    error = partial(error_of_blocks, outside, outside_target, draft, "draft_swa")
    assert error(UnroundedOracle(), draft_window=12) > 0.1
    assert error(UnroundedOracle(), draft_window=12, draft_rope_base=1e4) < 1e-4


@pytest.fixture(params=["oracle", "cpu", "cuda"])
def device_and_tolerance(request):
    """Tensor cores also round queries and odds."""
    device = OracleDevice() if request.param == "oracle" else request.getfixturevalue(request.param)
    return device, 1e-2 if request.param == "cuda" else 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_mtp_matches_its_math(tmp_path, device_and_tolerance, architecture):
    device, tolerance = device_and_tolerance
    target = write_qwen(tmp_path / "target.gguf", architecture, layers=2, mtp=True)
    with Rig(target, device, draft="mtp", budget=3, ubatch_size=40) as rig:
        seen, job = rig.watch_draft(), rig.submit(PROMPT, 6)
        rig.finish()
    for length in sorted(seen)[:2]:
        expected = mtp_logits(target, [*PROMPT, *job.output][:length], passes=3)
        np.testing.assert_allclose(np.vstack(seen[length]), expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("naming", [None, "dflash", "qwen35-dflash-draft", "dspark"])
def test_dspark_matches_its_math(tmp_path, monkeypatch, device_and_tolerance, naming):
    device, tolerance = device_and_tolerance
    target = write_qwen(tmp_path / "target.gguf", "qwen35", layers=2)
    config = drafts.TINY | drafts.DSPARK | {"noise": naming == "dspark"}
    weights, draft = drafts.random_draft(config), tmp_path / "draft"
    if naming:  # Lucebox's head keeps DFlash's alignment, unless the file says otherwise.
        aligned = {f"{naming}.dflash.sample_from_anchor": True} if naming.startswith("qwen") else {}
        drafts.write_draft_gguf(draft, config, naming, weights, aligned)
    else:
        drafts.write_checkpoint(draft, config, weights)
    proposed, propose = [], BlockProposer.propose
    monkeypatch.setattr(BlockProposer, "propose", lambda *given: (propose(*given), proposed.extend(given[1])))
    with Rig(target, device, draft=str(draft), ubatch_size=40) as rig:
        seen, job = rig.watch_draft(), rig.submit(PROMPT, 10)
        rig.finish()
    for length, proposal in zip(sorted(seen)[:2], proposed, strict=False):
        logits, confidences = dspark_logits(target, config, weights, [*PROMPT, *job.output][:length])
        np.testing.assert_allclose(np.vstack(seen[length]), logits, atol=tolerance)
        np.testing.assert_allclose([level[0].score for level in proposal.levels], confidences, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("naming", "vocabulary"), [(None, drafts.REDUCED), ("dflash", {})], ids=["reduced", "whole"])
def test_dflash_2_matches_its_math(tmp_path, device_and_tolerance, naming, vocabulary):
    device, tolerance = device_and_tolerance
    target, draft = write_qwen(tmp_path / "target.gguf", "qwen35", layers=2), tmp_path / "draft"
    config = drafts.TINY | drafts.DFLASH2 | vocabulary | {"layer_types": None}
    draft = drafts.write_draft_gguf(draft, config, naming) if naming else drafts.write_checkpoint(draft, config)
    anchor, proposal, _ = first_proposal(target, device, draft, PROMPT[:20])
    scores_after = dflash2_scores(target, config, drafts.random_draft(config), [*PROMPT[:20], anchor])

    def assert_agree(candidates, expected):
        assert dict.fromkeys(expected, 0) | dict(candidates) == pytest.approx(expected, abs=tolerance)

    parent = anchor
    for depth, level in enumerate(proposal.levels):
        assert_agree(level, expected := scores_after(depth, parent))
        parent = level[0].token
        assert parent == max(expected, key=expected.get)
    assert len(proposal.levels) == 7
    for sibling, _ in proposal.levels[2]:
        assert_agree(proposal.after(3, sibling), scores_after(3, sibling))


@pytest.mark.parametrize("kind", [{}, drafts.DSPARK], ids=["dflash", "dspark"])
def test_a_reduced_vocabulary_proposes_the_targets_tokens_from_every_format(cpu, tmp_path, kind):
    target, config = write_llama(tmp_path / "target.gguf"), drafts.TINY | kind | drafts.REDUCED
    config |= {"sample_from_anchor": False}
    weights, own = drafts.random_draft(config), {"architectures", "block_size", "draft_vocab_size"}
    nested = {key: config[key] for key in own} | {  # As the `speculators` library writes it.
        "transformer_layer_config": {
            key: config[key] for key in config.keys() - own - {"dflash_config", "sample_from_anchor"}
        },
        "mask_token_id": 256,
        "aux_hidden_state_layer_ids": [1, 2],
    }
    formats = (
        drafts.write_checkpoint(tmp_path / "flat", config),
        drafts.write_checkpoint(tmp_path / "nested", nested, weights),
        drafts.write_draft_gguf(
            tmp_path / "draft.gguf", config, "dflash", metadata={"dflash.sample_from_anchor": False}
        ),
    )
    _, proposals, logits = zip(*(first_proposal(target, cpu, draft, PROMPT) for draft in formats), strict=True)
    expected = np.flatnonzero(weights["t2d"])[logits[0].argmax(axis=1)].tolist()
    assert [proposal.best_path for proposal in proposals] == [expected] * 3


@pytest.mark.parametrize(
    "spelling",
    [
        {"aux_hidden_state_layer_ids": [2, 4, 6]},
        {},
        {"architectures": ["DSparkDraftModel"], "sample_from_anchor": False},
    ],
    ids=["layers entered", "default taps", "alignment"],
)
def test_a_checkpoints_other_spellings_are_read(cpu, tmp_path, spelling):
    target, seen = write_llama(tmp_path / "target.gguf", layers=8), []
    usual = drafts.TINY | {"dflash_config": {"mask_token_id": 256, "target_layer_ids": [1, 3, 5]}}
    for index, config in enumerate((usual, usual | {"dflash_config": {"mask_token_id": 256}} | spelling)):
        folder = drafts.write_checkpoint(tmp_path / str(index), config, drafts.random_draft(usual))
        with Rig(target, cpu, draft=str(folder)) as rig:
            seen.append(rig.watch_draft())
            rig.submit(PROMPT, 4)
            rig.finish()
    np.testing.assert_equal(*seen)
    assert seen[0]
