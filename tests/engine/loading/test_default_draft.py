"""With no flag, a file's own MTP block is used where it costs little memory."""

from dataclasses import replace

import pytest

from engine import EngineSettings, MemoryLimit, ModelFileError, plan
from engine.units import GIB
from testkit.models.qwen import write_qwen
from testkit.models.stand_ins import QWEN36_27B


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    stand_in = replace(QWEN36_27B, blueprint=replace(QWEN36_27B.blueprint, mtp=True))
    return stand_in.write(tmp_path_factory.mktemp("mtp"), header_only=True)


def planned(path, card_gib, **settings):
    memory = MemoryLimit(int(card_gib * GIB)), MemoryLimit(64 * GIB, "cpu")
    return plan(EngineSettings(model=str(path), device="cuda", memory=memory, **settings), 100, 2)


@pytest.mark.slow
def test_the_27b_drafts_with_its_block_for_under_a_tenth_of_its_context(dense):
    chosen, lookup = planned(dense, 22), planned(dense, 22, draft="ngram")
    assert (chosen.draft, lookup.draft) == ("mtp", "ngram") and chosen.placement == lookup.placement
    assert 0.9 * lookup.max_prompt_tokens < chosen.max_prompt_tokens < lookup.max_prompt_tokens

    asked = planned(dense, 22, max_ctx=lookup.max_prompt_tokens)
    assert (asked.draft, asked.context_advice) == ("ngram", None) and "would shorten" in asked.draft_advice


@pytest.mark.slow
def test_a_context_under_32k_is_not_shortened(dense):
    chosen = planned(dense, 17)
    assert chosen.draft == "ngram" and "would shorten" in chosen.draft_advice
    assert planned(dense, 17, max_ctx=8192).draft == "mtp"


def test_it_is_not_used_beside_experts_on_the_host(tmp_path):
    chosen = planned(write_qwen(tmp_path / "m.gguf", "qwen35moe", layers=2, mtp=True), 22, cpu_moe=True)
    assert chosen.draft == "ngram" and "experts on the host" in chosen.draft_advice


@pytest.mark.parametrize(
    ("settings", "draft"),
    [({}, "mtp"), ({"draft": "ngram"}, "ngram"), ({"budget": 0}, "none"), ({"draft_gpu": 3}, "ngram")],
)
def test_flags_overrule_the_choice(tmp_path, settings, draft):
    assert planned(write_qwen(tmp_path / "m.gguf", "qwen35", mtp=True), 1, **settings).draft == draft


def test_a_broken_block_stops_the_start_only_if_it_is_asked_for(tmp_path):
    path = write_qwen(tmp_path / "m.gguf", "qwen35", layers=2, mtp=True, tensors={"blk.2.nextn.enorm.weight": None})
    assert planned(path, 1).draft == "ngram"
    with pytest.raises(ModelFileError, match="enorm"):
        planned(path, 1, draft="mtp")
