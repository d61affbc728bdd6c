"""Through the real scheduler, every architecture gives the same bits with drafts, cache hits and preemption."""

import random
from functools import partial

import pytest

from engine.backends.oracle import OracleDevice
from engine.memory.ledger import Item
from engine.protocol.request import Sampling
from engine.scheduling.job import Exit
from statemachine import Event
from testkit.drafting import Coach, Rig
from testkit.models.deepseek import write_deepseek, write_dspark
from testkit.models.families import FAMILIES, write_family
from testkit.models.llama import EOS, IM_START, VOCAB_SIZE

pytestmark = pytest.mark.slow

SAMPLED = Sampling(temperature=0.8, logit_bias={EOS: -100})
OPENING = [EOS, 10, IM_START, 97, 10]
ANSWER_TOKENS = 70


def words(count, seed):
    return [*random.Random(seed).choices(range(256), k=count), *OPENING]


def undisturbed(path, device, prompt, **settings):
    with Rig(path, device, no_draft=True, **settings) as rig:
        job = rig.submit(prompt, ANSWER_TOKENS, SAMPLED)
        rig.finish()
    return rig.picks[job]


def converse(path, device, draft, **settings):
    """Two turns, each several windows long. Each is drafted for, beside a neighbour, and is preempted once."""
    first = words(150, 0)
    expected = {len(first): undisturbed(path, device, first, **settings)}
    second = [*first, *(pick.token for pick in expected[len(first)]), *words(40, 1)]
    expected[len(second)] = undisturbed(path, device, second, **settings)

    def truth_of(job):
        return [pick.token for pick in expected.get(job.prompt_tokens, [])]

    coach = partial(Coach, truth_of=truth_of, vocabulary=VOCAB_SIZE)
    with Rig(path, device, draft=str(draft), coach=coach, no_prefix_cache=False, ubatch_size=37, **settings) as rig:
        for prompt in (first, second):
            job, _ = rig.submit(prompt, ANSWER_TOKENS, SAMPLED), rig.submit(words(60, len(prompt)), 4)
            while len(job.output) < 20:
                rig.turn()
            rig.scheduler.dismiss(job, Exit(Event.PREEMPTED, "test"))
            if prompt is first:
                rig.assembly.cache.clear()  # So that one is prefilled again, and the other resumes from the cache.
            rig.finish()
            assert rig.picks[job] == expected[len(prompt)]
        assert job.cache_use.cached_tokens >= len(first) + ANSWER_TOKENS - 1 and rig.moves


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_cache_hits_and_preemption_change_no_bit(tmp_path, cpu, family):
    converse(write_family(tmp_path / "m.gguf", family, weight_type="Q8_0"), cpu, "ngram")


@pytest.mark.parametrize("draft", ["dflash", "small", "its own family"])
@pytest.mark.parametrize("family", ["gemma4-e", "gpt-oss"])
def test_a_model_with_windows_takes_a_draft_model(files, tmp_path, cpu, family, draft):
    draft = files.get(draft) or write_family(tmp_path / "draft.gguf", family, seed=1)
    converse(write_family(tmp_path / "m.gguf", family, weight_type="Q8_0"), cpu, draft)


@pytest.mark.parametrize("settings", [{}, {"cache_type_k": "kvarn4", "cache_type_v": "kvarn4"}], ids=["f16", "kvarn4"])
def test_gemma_with_shared_caches_takes_its_assistant(files, tmp_path, cpu, settings):
    converse(write_family(tmp_path / "m.gguf", "gemma4-e", weight_type="Q8_0"), cpu, files["assistant"], **settings)


@pytest.mark.parametrize("draft", ["ngram", "mtp", "dspark"])
def test_deepseek_changes_no_bit_with_any_of_its_drafts(tmp_path, cpu, draft):
    draft = write_dspark(tmp_path / "draft.gguf", weight_type="Q8_0") if draft == "dspark" else draft
    converse(write_deepseek(tmp_path / "m.gguf", weight_type="Q8_0", mtp=True), cpu, draft)


def test_a_draft_may_lack_the_padding_of_the_targets_vocabulary(files, tmp_path):
    path, prompt = write_family(tmp_path / "m.gguf", "gemma3", vocabulary=VOCAB_SIZE + 64), [VOCAB_SIZE + 63, 5] * 9
    with Rig(path, OracleDevice(), draft=str(files["small"])) as rig:  # The oracle would fail on a row past the table.
        job = rig.submit(prompt, 4, SAMPLED)
        rig.finish()
    assert job.draft.proposed and rig.picks[job] == undisturbed(path, OracleDevice(), prompt)[:4]


def test_qwen3_next_drafts_with_its_mtp_block(tmp_path, cpu):
    converse(write_family(tmp_path / "m.gguf", "qwen3next", weight_type="Q8_0", mtp=True), cpu, "mtp")


@pytest.mark.parametrize(("target", "draft"), [("dense", "small"), ("hybrid", "mtp"), ("hybrid", "dflash")])
def test_a_window_on_every_layer_changes_none_of_that(files, cpu, target, draft):
    converse(files[target], cpu, files[draft], fa_window=40)


def test_a_window_holds_the_same_memory_at_any_depth(files, cpu):
    held = set()
    with Rig(files["dense"], cpu, no_draft=True, fa_window=40, ubatch_size=32) as rig:
        job = rig.submit(words(100, 0), 400, SAMPLED)
        while rig.turn():
            if job.admitted and job.output:
                [window] = job.sequence.holdings[0].windows.values()
                held.add((len(window.pages), rig.pools[0].ledger.items[Item.WINDOW]))
    assert [pages for pages, _ in held] == [2]
