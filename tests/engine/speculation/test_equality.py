"""Speculation changes no token, and no bit of a token's log-probability."""

import random
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from engine.backends.cpu.device import CpuDevice
from engine.programs.program import Shape
from engine.protocol.request import Sampling
from engine.scheduling.job import Exit
from engine.speculation.proposal import Candidate
from statemachine import Event
from testkit.drafting import GREEDY, Coach, Rig
from testkit.models import drafts
from testkit.models.llama import VOCAB_SIZE
from testkit.splits import Split

pytestmark = pytest.mark.slow


SEEDED = Sampling(
    temperature=1.2, top_k=50, top_p=0.97, presence_penalty=0.4, frequency_penalty=0.3, repeat_penalty=1.2
)
DRAFTS = ("ngram", "small", "small hybrid", "dflash", "dspark")
PAIRS = [*((target, draft) for target in ("dense", "hybrid") for draft in DRAFTS), ("hybrid", "mtp")]
PAIRS += [("hybrid", "dflash2"), ("dense", "reduced"), ("gemma", "assistant")]
WIDTHS = (0, 1, 4, 22, 64)
CASES = [(range(3, 60), GREEDY), (range(40, 49), SEEDED)]


@cache
def plain_picks(target, device, tokens, **options):
    with Rig(target, device, no_draft=True, **options) as rig:
        jobs = [rig.submit(prompt, tokens, sampling) for prompt, sampling in CASES]
        rig.finish()
        return [rig.picks[job] for job in jobs]


def coach_for(expected):
    truths = {len(prompt): [pick.token for pick in picks] for (prompt, _), picks in zip(CASES, expected, strict=True)}
    return partial(Coach, truth_of=lambda job: truths[job.prompt_tokens], vocabulary=VOCAB_SIZE)


def squeeze(rig, share):
    """A budget between the least that the running jobs need and what would let them speculate in full."""
    pool, jobs = rig.pools[0], rig.scheduler.running
    step = rig.assembly.planner.largest(jobs, holds_draft=True, starved=False)[0]
    pages = {kind: sum(step.pages(job, kind) for job in jobs) for kind in pool.page_pools}
    least, most = (
        sum(pool.cost(len(jobs), pages, pool.costliest(shapes), with_draft).values())
        for shapes, with_draft in (([Shape(2, 2)], False), (step.shapes, True))
    )
    pool.ledger.budget_bytes = int(least + share * (most - least))


def speculate(rig, tokens, pressed):
    jobs, shares = [rig.submit(prompt, tokens, sampling) for prompt, sampling in CASES], random.Random(1)
    while rig.turn():
        rig.pools[0].ledger.budget_bytes = 2**40
        if pressed and rig.scheduler.running and all(job.output for job in jobs):
            squeeze(rig, shares.choice([0, 0.3, 0.6, 0.8, 0.9, 0.97, 1, 1]))
    return jobs


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("target", "draft"), PAIRS)
def test_tokens_equal_plain_decoding(files, cpu, target, draft, width):
    """Every draft model runs alone, and under memory pressure also beside the lookup."""
    expected = plain_picks(files[target], cpu, 150)
    for pressed in (False, True):
        mixes = draft == "ngram" or (pressed and target == "hybrid")
        options = {"draft": str(files[draft]), "budget": width, "no_lookup": not mixes}
        with Rig(files[target], cpu, coach=coach_for(expected), **options) as rig:
            jobs = speculate(rig, 150, pressed)
            assert [rig.picks[job] for job in jobs] == expected
            if not pressed:
                assert max(rig.lines) >= min(width + 1, 10) and not rig.events("clamp")
                assert rig.moves or width < 4
                assert sum(job.draft.accepted for job in jobs) == sum(rig.lines) - len(rig.lines)
            elif width > 4:
                granted = {clamp["granted"] for clamp in rig.events("clamp", what="draft_width")}
                assert len(granted) > (draft == "ngram")  # A model's own scratch can cover all narrower widths.
                assert draft == "ngram" or len(rig.events("unpark")) > 1


@pytest.mark.parametrize(("target", "draft"), PAIRS)
def test_tokens_equal_plain_decoding_on_cuda(files, cuda, target, draft):
    """Widths are asked for by the requests, and change from one step to the next."""
    expected = plain_picks(files[target], cuda, 36)
    options = {"draft": str(files[draft]), "no_lookup": target == "dense" and draft != "ngram"}
    with Rig(files[target], cuda, coach=coach_for(expected), **options) as rig:
        jobs, widths = [rig.submit(prompt, 36, sampling) for prompt, sampling in CASES], random.Random(0)
        for width in (64, 64, 22, 4, 1, 0):
            for job in jobs:
                job.draft.requested_width = width
            rig.turn()
        while rig.turn():
            jobs[0].draft.requested_width = jobs[1].draft.requested_width = widths.choice(WIDTHS)
        assert [rig.picks[job] for job in jobs] == expected and max(rig.lines) > 3 and rig.moves


def test_the_trees_of_dflash_2s_own_selector_change_no_token(files, cpu, tmp_path):
    """Nothing is coached. The target is biased to the draft's 16 tokens, so the true one is always a candidate."""
    config = drafts.TINY | drafts.DFLASH2 | {"draft_vocab_size": 16}
    draft, answers = str(drafts.write_checkpoint(tmp_path / "draft", config)), []
    bias = dict.fromkeys(np.flatnonzero(drafts.random_draft(config)["t2d"]).tolist(), 20.0)
    for options in ({"no_draft": True}, {"draft": draft}, {"draft": draft, "no_lookup": False}):
        with Rig(files["dense"], cpu, budget=64, **options) as rig:
            jobs = [rig.submit(prompt, 40, replace(sampling, logit_bias=bias)) for prompt, sampling in CASES]
            rig.finish()
        answers.append([rig.picks[job] for job in jobs])
        assert "no_draft" in options or (min(job.draft.accepted for job in jobs) > 5 and rig.moves)
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("cache_type", ["q8_0", "tq3_0"])
def test_a_quantised_cache_is_rolled_back_too(files, cpu, cache_type):
    kv_config = {"cache_type_k": cache_type, "cache_type_v": cache_type, "fa_window": 40}
    expected = plain_picks(files["hybrid"], cpu, 90, **kv_config)
    with Rig(
        files["hybrid"], cpu, draft=str(files["dflash"]), budget=22, coach=coach_for(expected), **kv_config
    ) as rig:
        assert [rig.picks[job] for job in speculate(rig, 90, pressed=True)] == expected and rig.moves


@pytest.mark.parametrize("draft", [*DRAFTS[1:], "mtp", "dflash2", "reduced"])
def test_a_draft_may_be_on_a_third_device(files, cpu, draft):
    """Each segment is run by the same kernels, so even the draft's own logits must not change."""
    expected, seen = plain_picks(files["hybrid"], cpu, 40), []
    divided = Split(embedding=True, layers=1, draft_site=2)
    for devices, placement in (([cpu], None), ([cpu, CpuDevice(1), CpuDevice(1)], divided)):
        options = {"draft": str(files[draft]), "coach": coach_for(expected), "placement": placement}
        with Rig(files["hybrid"], *devices, **options) as rig:
            seen.append(rig.watch_draft())
            assert [rig.picks[job] for job in speculate(rig, 40, pressed=False)] == expected
    np.testing.assert_equal(*seen)
    assert len(seen[0]) > 3


@pytest.mark.parametrize("mishap", ["pause", "park", "preemption", "chunks", "deep acceptance"])
@pytest.mark.parametrize("draft", [*DRAFTS[1:], "mtp"])
def test_a_drafts_context_has_no_holes(files, cpu, draft, mishap):
    expected, (prompt, _), options = plain_picks(files["hybrid"], cpu, 60), CASES[0], {"draft": str(files[draft])}
    with Rig(files["hybrid"], cpu, coach=partial(coach_for(expected), right_levels=0), budget=4, **options) as rig:
        undisturbed = rig.watch_draft()
        rig.submit(prompt, 60)
        rig.finish()

    coach = partial(coach_for(expected), right_levels=None if mishap == "deep acceptance" else 0)
    with Rig(
        files["hybrid"], cpu, coach=coach, budget=4, ubatch_size=7 if mishap == "chunks" else 512, **options
    ) as rig:
        job = rig.submit(prompt, 60)
        while len(job.output) < 5:
            rig.turn()
        if mishap == "preemption":
            rig.scheduler.dismiss(job, Exit(Event.PREEMPTED, "test"))
        for _ in range(9):
            job.draft.requested_width = 0 if mishap == "pause" else 4
            if mishap == "park":
                rig.pools[0].ledger.budget_bytes = 2**40
                squeeze(rig, 0)
            rig.turn()
        assert bool(rig.events("park")) == (mishap == "park")
        job.draft.requested_width, rig.pools[0].ledger.budget_bytes = 4, 2**40
        seen = rig.watch_draft()
        rig.finish()
    assert len(seen) > 5
    np.testing.assert_equal(dict(seen), {length: undisturbed[length] for length in seen})


def test_twenty_prompts_get_the_same_tokens_at_every_width(files, cpu):
    """The model is its own draft, so its candidates are right."""
    answers = []
    for width in (0, 1, 4, 8):
        with Rig(files["dense"], cpu, draft=str(files["dense"]), budget=width, max_running=2) as rig:
            jobs = [rig.submit(range(index, 2 * index + 3), 20) for index in range(20)]
            rig.finish()
        assert any(job.draft.accepted for job in jobs) == (width > 0)
        answers.append([rig.picks[job] for job in jobs])
    assert all(each == answers[0] for each in answers)


@pytest.mark.parametrize(
    ("target", "draft", "cache"),
    [
        ("wide", "ngram", "kvarn2"),
        ("wide", "small", "q4_0"),
        *(("hybrid", each, "kvarn4") for each in (*DRAFTS, "mtp")),
    ],
)
def test_a_cache_with_a_tail_gives_the_same_tokens_however_it_is_filled(files, cpu, target, draft, cache):
    """Pages end amid draft tokens, and leave the tail. The second prompt resumes in the middle of the first's page."""
    first, tokens = [3 + index * index % 200 for index in range(370)], 70
    prompts, options = [first, [*first, *range(50, 120)]], {"cache_type_k": cache, "cache_type_v": cache}
    options |= {"kv_tail_tokens": 22, "budget": 22}
    with Rig(files[target], cpu, no_draft=True, **options) as rig:
        jobs = [rig.submit(prompt, tokens) for prompt in prompts]
        rig.finish()
        expected = {len(prompt): rig.picks[job] for prompt, job in zip(prompts, jobs, strict=True)}

    def truth_of(job):
        return [pick.token for pick in expected[job.prompt_tokens]]

    options |= {"draft": str(files[draft]), "no_prefix_cache": False, "ubatch_size": 45}
    with Rig(files[target], cpu, coach=partial(Coach, truth_of=truth_of, vocabulary=VOCAB_SIZE), **options) as rig:
        for prompt, uses_cache in ((prompts[0], True), (prompts[1], True), (prompts[1], False)):
            job = rig.submit(prompt, tokens, uses_cache=uses_cache)
            while len(job.output) < 20:
                rig.turn()
            rig.scheduler.dismiss(job, Exit(Event.PREEMPTED, "test"))
            rig.finish()
            assert rig.picks[job] == expected[len(prompt)] and job.draft.accepted
            assert (job.cache_use.cached_tokens > 360) == (uses_cache and prompt is prompts[1])
        assert rig.moves


def test_a_request_cannot_draft_further_than_the_tail_holds(files, cpu):
    prompt = [3 + index * index % 200 for index in range(190)]
    options = {"cache_type_k": "q4_0", "cache_type_v": "q4_0", "kv_tail_tokens": 16}
    with Rig(files["wide"], cpu, no_draft=True, **options) as rig:
        job = rig.submit(prompt, 100)
        rig.finish()
        expected = rig.picks[job]

    class Forking(Coach):
        """Drafts two long branches. The true one is second, so its tokens' slots are not their positions."""

        def propose(self, proposals, step):
            super().propose(proposals, step)
            for first in (each.levels[0] for each in proposals if each.levels):
                first.insert(0, Candidate((first[0].token + 1) % VOCAB_SIZE, 0.95))

    truth = [pick.token for pick in expected]
    coach = partial(Forking, truth_of=lambda job: truth, vocabulary=VOCAB_SIZE, right_levels=100)
    with Rig(files["wide"], cpu, coach=coach, **options) as rig:
        job = rig.submit(prompt, 100, draft_budget=200)
        rig.finish()
        assert rig.picks[job] == expected
        assert (job.draft.requested_width, job.draft.granted_width) == (200, 16)
