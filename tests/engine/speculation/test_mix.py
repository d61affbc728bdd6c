"""The lookup and a draft model in one tree, and drafts for sampled answers."""

from collections import Counter
from types import SimpleNamespace

import pytest

from engine.protocol.request import Sampling
from engine.speculation import sampled_scores
from engine.speculation.acceptance import Acceptance, Calibration
from engine.speculation.ngram import Lookup
from engine.speculation.proposal import Candidate
from testkit.drafting import GREEDY, Eager, Rig
from tests.engine.speculation.test_equality import SEEDED, squeeze

PROMPT = [5, 6, 7]
REPEATING = Sampling(temperature=0, logit_bias={9: 100.0})


def plain_picks(target, cpu, tokens, sampling):
    with Rig(target, cpu, no_draft=True) as rig:
        job = rig.submit(PROMPT, tokens, sampling)
        rig.finish()
        return rig.picks[job]


def mixing(files, cpu, draft, **settings):
    return Rig(files["dense"], cpu, draft=str(files[draft]), no_lookup=False, **settings)


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("width", [1, 7, 64])
def test_a_mix_gives_the_tokens_of_plain_decoding(files, cpu, sampling, width):
    with mixing(files, cpu, "dense", budget=width) as rig:
        job = rig.submit(PROMPT, 30, sampling)
        rig.finish()
    assert rig.picks[job] == plain_picks(files["dense"], cpu, 30, sampling) and job.draft.accepted


@pytest.mark.parametrize(("settings", "longest"), [({}, 64), ({"budget": 15}, 16)], ids=["by default", "with a budget"])
def test_a_long_copy_goes_64_tokens_a_step(files, cpu, settings, longest):
    with Rig(files["dense"], cpu, **settings) as rig:
        job = rig.submit(PROMPT, 200, REPEATING)
        rig.finish()
    assert max(rig.lines) == longest == 1 + job.draft.granted_width == 1 + job.draft.requested_width


def test_the_lookup_drafts_while_the_draft_model_is_parked(files, cpu):
    with mixing(files, cpu, "dense", budget=3) as rig:
        job = rig.submit(PROMPT, 30, REPEATING)
        rig.turn()
        squeeze(rig, 0.5)
        steps = list(iter(rig.turn, None))
    assert not any(step.holds_draft for step in steps) and job.draft.accepted > 15


def test_the_lookup_drafts_for_more_streams_than_the_draft_model_serves(files, cpu):
    with mixing(files, cpu, "small", budget=30) as rig:
        jobs = [rig.submit([9] * 40, 12, REPEATING) for _ in range(6)]
        rig.turn()
        rig.turn()
        assert all(job.draft.accepted for job in jobs)


def test_the_draft_model_rests_while_the_lookup_is_sure_but_is_not_left_far_behind(files, cpu):
    with mixing(files, cpu, "small", budget=15) as rig:
        job, passes, backlogs = rig.submit([9] * 40, 400, REPEATING), rig.watch_draft(), []
        while rig.turn() and job.admitted:
            backlogs.append(job.computed_tokens - job.sequence.draft_computed_tokens)
    assert min(passes) > 256 and max(backlogs) <= 256 + 16


def test_a_small_draft_checks_the_lookups_guess_in_one_pass(files, cpu, monkeypatch):
    """The model is its own draft, and the lookup is right. The logits are those of one pass for each token."""
    truth, seen = [pick.token for pick in plain_picks(files["dense"], cpu, 8, GREEDY)], {}
    monkeypatch.setattr(Lookup, "candidates", lambda _, path: [Candidate(truth[(1 + len(path)) % 8], 0.8)])
    for no_lookup in (True, False):
        with Rig(files["dense"], cpu, draft=str(files["dense"]), no_lookup=no_lookup, budget=6) as rig:
            passes = rig.watch_draft()
            rig.submit(PROMPT, 8)
            rig.finish()
        seen[no_lookup] = [logits.tolist() for logits in passes[len(PROMPT) + 1]]
    assert len(seen[True]) == 6 and seen[False] == [[row for logits in seen[True] for row in logits]]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=0.7, top_k=8), Sampling(temperature=1.5, top_k=3), Sampling(top_k=4, presence_penalty=0.5)],
    ids=["temperature", "top_k", "penalty"],
)
def test_a_perfect_draft_guesses_what_the_sampler_picks(files, cpu, sampling, monkeypatch):
    def share_accepted():
        with Rig(files["dense"], cpu, draft=str(files["dense"]), budget=1, pace=Eager()) as rig:
            job = rig.submit(PROMPT, 60, sampling)
            rig.finish()
        return job.draft.accepted / job.draft.proposed

    assert share_accepted() > 0.9
    noise = sampled_scores.gumbel_noise
    monkeypatch.setattr(sampled_scores, "gumbel_noise", lambda seed, at, tokens: noise(seed, at + 1, tokens))
    assert share_accepted() < 0.7


def test_a_new_answer_starts_with_what_earlier_ones_taught():
    calibration, modest = Calibration(), {1: 0.3}
    for _ in range(30):
        acceptance = Acceptance(calibration)
        for _ in range(10):
            acceptance.learn(modest, {}, 1)
    assert Acceptance().chances(modest, {})[1] < 0.5 < 0.75 < Acceptance(calibration).chances(modest, {})[1]


@pytest.mark.parametrize("bias", [{}, {9: 2.0}, {9: -1e20}])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_lone_candidate_is_scored_as_it_is_beside_a_hopeless_one(temperature, bias):
    how = Sampling(temperature=temperature, presence_penalty=1, frequency_penalty=0.5, logit_bias=bias)
    job = SimpleNamespace(sampling=how, seed=3, length=50, output_counts=Counter({9: 2}))
    alone, beside = (sampled_scores.as_sampled(job, (9, 4), scores) for scores in ({9: 0.8}, {9: 0.8, 1: 1e-15}))
    assert alone[9] == pytest.approx(beside[9]) and alone[9] != 0.8


@pytest.mark.parametrize("neighbours_budget", [15, 100])
def test_a_copy_widens_whatever_its_neighbour_asks_for(files, cpu, neighbours_budget):
    with Rig(files["dense"], cpu) as rig:
        copying = rig.submit([9] * 40, 100, REPEATING)
        rig.submit([9] * 40, 100, REPEATING, draft_budget=neighbours_budget)
        for _ in range(3):
            rig.turn()
    assert copying.draft.requested_width == 63


def test_a_copy_does_not_ask_for_more_width_while_memory_denies_it_the_usual(files, cpu):
    with Rig(files["hybrid"], cpu) as rig:
        job = rig.submit([9] * 40, 20, REPEATING)
        rig.turn()
        squeeze(rig, 0.5)
        rig.finish()
    assert job.draft.accepted and job.draft.granted_width < job.draft.requested_width == 15


def test_without_the_lookup_or_a_draft_model_no_width_is_asked_for(files, cpu):
    with Rig(files["dense"], cpu, draft="auto", no_lookup=True) as rig:
        job = rig.submit(PROMPT, 4, REPEATING)
        rig.finish()
    assert job.draft.requested_width == job.draft.granted_width == 0
