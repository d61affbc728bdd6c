"""The start-up check at real models' shapes, with every kind of draft, and against a range of subtle bugs."""

import re
from functools import partial

import pytest

from engine import StartupError
from engine.files import cache
from engine.files.blocks import BF16, F32, NVFP4, PTQ1_0
from engine.programs.program import bucket
from testkit import emulator
from testkit.devices import require_emulator
from testkit.models import drafts
from testkit.models.equivalents import ROTATED, rotation_keys, scale_tensors
from testkit.models.families import FAMILIES, write_family
from testkit.models.headers import Tensor
from testkit.models.llama import write_llama
from testkit.models.qwen import write_qwen
from testkit.models.stand_ins import (
    GEMMA4_26B_A4B,
    GEMMA4_31B,
    GEMMA4_E4B,
    GPT_OSS_20B,
    QWEN36_27B,
    QWEN36_35B_A3B,
    StandIn,
)
from testkit.splits import Split
from tests.support.kernel_check import assert_trials_cover, checked, division_of, edited

EVERY_ROW_COUNT = sorted(set(map(bucket, range(1, 513))))
MAX_ERROR_SHARE = 0.25  # Of a tolerance. The rest is left for a real card's rounding.

# The text as it is, the text with the bug, and the kernel to blame.
BUGS = {
    "codes are truncated": ("rintf(value * (scale ? 1 / scale : 0))", "value * (scale ? 1 / scale : 0)", "."),
    "a norm has no epsilon": ("norm.out_width + norm.scalar", "norm.out_width", "."),
    "a deferred norm's sums are off": ("[column / WARP] = squares", "[column / WARP] = squares * 1.002f", "pipelined"),
    "a tree advances the convolution": ("if (!run.advances) return;", "", "."),
    "a tree advances the delta rule": ("run.advances && value < dim", "value < dim", "delta_rule"),
    "a tree's nodes are stored by position": ("place.slot % PAGE_TOKENS", "place.position % PAGE_TOKENS", "attend"),
    "splits are merged without rescaling": ("old_share = expf(max_score - base)", "old_share = 1", "attend"),
    "top-p keeps too few": ("(double)params.top_p * mass", "0.9 * params.top_p * mass", "sample"),
    "top-p keeps too many": ("(double)params.top_p * mass", "1.1 * params.top_p * mass", "sample"),
    "top-k keeps one too few": ("cutoff, false, params.top_k)", "cutoff, false, params.top_k - 1)", "sample"),
    "min-p keeps too few": ("params.min_p * CERTAIN_ODDS", "1.2f * params.min_p * CERTAIN_ODDS", "sample"),
    "penalties favour negative logits": ("logit * repeat", "logit * repeat + 9", "sample"),
    "stored output is not penalised": ("index < penalties.stored_count", "index < 0", "sample"),
    "the last expert is left out": ("rank < used; rank++", "rank < used - 1; rank++", "mix"),
}
# The same for what other families add, after the family that shows the bug.
FAMILY_BUGS = {
    "sinks are left out": ("gpt-oss", "return expf(resolve(step, op.weight)[head] - max_score)", "return 0", "attend"),
    "gates have no limit": ("gpt-oss", "gate > limit ? limit : gate", "gate", "expert_product"),
    "positions have no temperature": ("mistral3", "op.second_scalar != 0", "false", "angles"),
    "every layer reads page table 0": (
        "gemma3",
        "tile.pages = pages_of(op, step)",
        "tile.pages = step->pages",
        "attend",
    ),
}
# The same for caches with a tail, after the cache type that shows the bug.
TAIL_BUGS = {
    "tiles are balanced for one round": ("kvarn4", "ROUNDS = 16", "ROUNDS = 1", "code_tiles"),
    "a page's first half is read twice": ("kvarn4", "half = next_page & 1", "half = 0", "attend"),
    "the tail begins a page late": (
        "q4_0",
        "(position - op.tail_tokens)",
        "(position + 64 - op.tail_tokens)",
        "attend",
    ),
    "wide tiles see too many quantised pages": (
        "q4_0",
        "last_seen(op, last_visible(tile.rows[row]))",
        "OCTETS > 1 && HAS_TAIL ? 1 << 20 : last_seen(op, last_visible(tile.rows[row]))",
        "attend",
    ),
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    require_emulator()
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")
    with emulator.fresh():
        yield


def assert_passes(path, **settings):
    device = checked(path, max_rows=512, **settings)
    worst = max(device.checker.errors.items(), key=lambda entry: entry[1])
    print(f"{device.checker.trials} trials; the largest error is {worst[1]:.2f} of the tolerance, in {worst[0]}")
    assert not device.choices.rejected and worst[1] < MAX_ERROR_SHARE


def test_the_27b_with_dflash_is_covered_and_passes(tmp_path):
    path = QWEN36_27B.write(tmp_path, header_only=True)
    draft = str(drafts.write_sparse_checkpoint(tmp_path / "draft", drafts.QWEN36_27B))
    assert_trials_cover(division_of(path, Split(embedding=True), draft=draft), EVERY_ROW_COUNT)
    assert_passes(path, draft=draft)


def test_the_27b_with_kvarn_and_dflash_is_covered_and_passes(tmp_path):
    path = QWEN36_27B.write(tmp_path, header_only=True)
    draft = str(drafts.write_sparse_checkpoint(tmp_path / "draft", drafts.QWEN36_27B))
    settings = {"draft": draft, "cache_type_k": "kvarn4", "cache_type_v": "kvarn4"}
    assert_trials_cover(division_of(path, Split(embedding=True), **settings), EVERY_ROW_COUNT)
    assert_passes(path, **settings)


def test_the_35b_a3b_is_covered_and_passes(tmp_path):
    path, caches = QWEN36_35B_A3B.write(tmp_path, header_only=True), {"cache_type_k": "q8_0", "cache_type_v": "q4_0"}
    assert_trials_cover(division_of(path, Split(embedding=True, expert_layers=10), **caches), EVERY_ROW_COUNT)
    assert_passes(path, **caches)


@pytest.mark.parametrize(
    ("stand_in", "settings"),
    [
        (GEMMA4_31B, {}),
        (GEMMA4_26B_A4B, {"cache_type_k": "q8_0", "cache_type_v": "q4_0"}),
        (GEMMA4_E4B, {}),
        (GPT_OSS_20B, {}),
    ],
    ids=["31B", "26B-A4B", "E4B", "gpt-oss"],
)
def test_gemma_4_and_gpt_oss_are_covered_and_pass(tmp_path, stand_in, settings):
    path = stand_in.write(tmp_path, header_only=True)
    assert_trials_cover(division_of(path, Split(embedding=True), **settings), EVERY_ROW_COUNT)
    assert_passes(path, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_covered_and_passes(tmp_path, family):
    path = write_family(tmp_path / "model.gguf", family, weight_type="Q8_0")
    assert_trials_cover(division_of(path), EVERY_ROW_COUNT)
    assert_passes(path)


class Rotated(StandIn):
    def _metadata(self, part):
        widths = {each.name: each.shape[-1] for each in self.tensors() if re.fullmatch(ROTATED, each.name)}
        return super()._metadata(part) | rotation_keys(widths, widths.values(), 1024)[0]


class WithScales(StandIn):
    def tensors(self):
        scales = scale_tensors(self.blueprint.shapes())
        return [*super().tensors(), *(Tensor(name, values.shape, F32) for name, values in scales.items())]


@pytest.mark.parametrize(("kind", "block_type"), [(Rotated, PTQ1_0), (WithScales, NVFP4)], ids=["Bonsai 2", "NVFP4"])
def test_the_27b_is_covered_and_passes_when_rotated_or_scaled(tmp_path, kind, block_type):
    floats = dict.fromkeys(("ssm_alpha", "ssm_beta"), BF16)
    path = kind("27B", QWEN36_27B.blueprint, block_type, block_type, floats).write(tmp_path, header_only=True)
    assert_trials_cover(division_of(path, Split(embedding=True)), EVERY_ROW_COUNT)
    assert_passes(path)


def test_the_27bs_dflash_2_is_covered(tmp_path):
    path = QWEN36_27B.write(tmp_path, header_only=True)
    draft = drafts.write_sparse_checkpoint(tmp_path / "draft", drafts.QWEN38_27B_DFLASH2)
    partition = division_of(path, Split(draft_site=1), draft=str(draft))
    assert_trials_cover(partition, row_counts=(2, 8, 32), site=1)


@pytest.mark.parametrize(
    ("kernel", "pattern", "replacement"),
    [
        ("convolve_block", r"2 \* row \+ side", "2 * row"),
        ("map_tokens", r"op\.weight\)\[candidate\.token\]", "op.weight)[0]"),
        ("score_pairs", r"first \+ blockIdx\.y;\n(.*)rank, before", r"first + blockIdx.y;\n\1rank, first"),
        ("embed", r"\[--output\]", "[output - 1]"),
    ],
)
def test_a_bug_in_a_kernel_of_dflash_2_is_caught(tmp_path, kernel, pattern, replacement):
    config = drafts.TINY | drafts.DFLASH2 | drafts.REDUCED
    path, draft = write_llama(tmp_path / "target.gguf"), drafts.write_checkpoint(tmp_path / "draft", config)
    with edited(pattern, replacement), pytest.raises(StartupError, match=kernel):
        checked(path, max_rows=8, draft=str(draft))  # Fewer rows have no parents.


@pytest.mark.parametrize("kind", ["mtp", "dspark", "dflash2", "model"])
def test_each_kind_of_draft_passes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("engine.models.drafts.base.COMMON_TOKENS", 0)  # Its head is masked, as a real one is.
    path = write_qwen(tmp_path / "target.gguf", "qwen35", weight_type="Q8_0", mtp=True)
    draft = {
        "mtp": "mtp",
        "dspark": drafts.write_draft_gguf(tmp_path / "d.gguf", drafts.TINY | drafts.DSPARK | {"noise": True}, "dspark"),
        "dflash2": drafts.write_checkpoint(tmp_path / "dflash2", drafts.TINY | drafts.DFLASH2 | drafts.REDUCED),
        "model": write_llama(tmp_path / "small.gguf", layers=1, width=32, heads=1, kv_heads=1, weight_type="F16"),
    }[kind]
    assert_passes(path, draft=str(draft))


@pytest.mark.parametrize(
    ("capability", "write", "settings"),
    [
        (86, partial(write_llama, width=40, heads=4, ffn=50, tied=True, biases=True), {"fa_window": 70}),
        (86, partial(write_qwen, architecture="qwen35moe", weight_type="F16", fused=True, state_dim=20), {}),
        (75, partial(write_llama, width=160, heads=6, head_dim=80, ffn=96, weight_type="BF16"), {}),
        (75, partial(write_qwen, architecture="qwen3", weight_type="Q5_1", head_dim=256), {"cache_type_v": "tq3_0"}),
        (
            86,
            partial(write_llama, head_dim=96),
            {"cache_type_k": "kvarn8", "cache_type_v": "kvarn5", "fa_window": 1100},
        ),
    ],
    ids=["ragged widths", "fused float experts", "BF16 on Turing", "wide heads on Turing", "KVarN in a window"],
)
def test_an_unusual_model_passes(tmp_path, capability, write, settings):
    with emulator.fresh(capability=capability):
        assert_passes(write(tmp_path / "model.gguf"), **settings)


@pytest.mark.parametrize("bug", [*BUGS, *FAMILY_BUGS, *TAIL_BUGS])
def test_a_subtle_bug_is_caught(tmp_path, bug):
    settings = {"max_rows": 8}
    if bug in BUGS:
        right, wrong, culprit = BUGS[bug]
        path = write_qwen(tmp_path / "hybrid.gguf", "qwen35moe" if culprit == "mix" else "qwen35", weight_type="Q8_0")
    elif bug in TAIL_BUGS:
        cache_type, right, wrong, culprit = TAIL_BUGS[bug]
        path = write_llama(tmp_path / "model.gguf", weight_type="Q8_0", head_dim=32)
        settings = {"max_rows": 96, "cache_type_k": cache_type, "cache_type_v": cache_type}
    else:
        family, right, wrong, culprit = FAMILY_BUGS[bug]
        path = write_family(tmp_path / "model.gguf", family, weight_type="Q8_0")
    with edited(re.escape(right), wrong):
        try:
            verdict = " ".join(checked(path, **settings).choices.rejected)
        except StartupError as error:
            verdict = str(error)
    print(verdict)
    assert re.search(culprit, verdict)
