"""What the lookup finds and proposes, and what that costs."""

import random
import tracemalloc
from types import SimpleNamespace

import pytest

from engine.memory.requests import Charge, Evictable, RequestMemory
from engine.protocol.request import Sampling
from engine.scheduling.job import Job
from engine.speculation.acceptance import Acceptance
from engine.speculation.ngram import INDEXED_TOKENS_PER_STEP, NgramProposer
from engine.speculation.ngram_index import BYTES_PER_TOKEN, MAX_PROBES, NGRAM_TOKENS, NgramIndex
from engine.speculation.proposal import Proposal
from engine.speculation.tree import accepted_count, ranked_nodes
from testkit.drafting import GREEDY

FILE = list(range(100, 160))


def job_with(prompt, **options):
    job = Job(owner=None, machine=None, prompt=prompt, max_tokens=10**6, sampling=GREEDY, seed=0, **options)
    job.admitted = SimpleNamespace(proposer_notes={})
    return job


def guess(job, count=4):
    proposal = Proposal(job, count, Acceptance())
    NgramProposer().propose([proposal], None)
    return proposal.likeliest_path((), 0, count)


@pytest.mark.parametrize(
    ("tokens", "guessed"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 5, 6, 7, 1, 2], [3, 4, 9, 2]),
        ([1, 2, 3, 0, 1, 2, 4, 8, 7, 6, 1, 2], [4, 8, 7, 6]),
        ([1, 3, 10, 1, 3, 11, 1, 4, 12, 1], [3, 11, 1, 4]),
        ([9, 1, 2, 3, 1], [2, 3, 1, 2]),
        ([*FILE, 0, *FILE[5:40], 1, 2, *FILE[:40]], FILE[40:44]),
    ],
    ids=["no match", "the longest", "the latest", "the commonest", "a loop", "longer than any n-gram"],
)
def test_the_lookup_drafts_what_followed_a_match(tokens, guessed):
    assert guess(job_with(tokens)) == guessed


@pytest.mark.parametrize("piece_tokens", [1, 100, 3000])
def test_the_index_finds_the_longest_match_however_it_was_filled(piece_tokens):
    rng, index = random.Random(0), NgramIndex(3000)
    text = rng.choices(range(40), k=3000)
    for start in range(0, len(text), piece_tokens):
        index.add(text[start : start + piece_tokens])
    for end, length in [(16, 16), (3000 - 1, 5), *((rng.randrange(50, 3000), rng.randrange(1, 50)) for _ in range(40))]:
        ending = [99, *text[end - length : end]]
        matches = index.longest_matches(ending, 3000)
        assert max(matches.values()) == length
        assert all(text[each - matched : each] == ending[-matched:] for each, matched in matches.items())


@pytest.mark.parametrize(
    ("edit", "resumed"),
    [([7], 21), ([7, 8, FILE[21]], 22), ([FILE[26]], 27)],
    ids=["one token replaced", "by two", "some removed"],
)
def test_a_copy_resumes_after_an_edit_though_the_text_has_later_matches(edit, resumed):
    job = job_with([*FILE, 7, 1, FILE[21], 2, FILE[26], 3, *FILE[:10]])
    guess(job)
    job.output += [*FILE[10:20], *edit]
    proposal = Proposal(job, 4, Acceptance())
    NgramProposer().propose([proposal], None)
    assert proposal.likeliest_path((FILE[resumed],), 0, 3) == FILE[resumed + 1 : resumed + 4]
    assert FILE[resumed] in proposal.chances(())
    assert len(edit) == 1 or guess(job, 1) == [FILE[resumed]]


def test_a_long_prompt_is_indexed_over_several_steps_and_then_costs_no_more(monkeypatch):
    prompt = random.Random(0).choices(range(50), k=2**17)
    job, steps = job_with(prompt + prompt[:20]), 1
    while not (guessed := guess(job)):
        assert job.lookup.value.index.length == steps * INDEXED_TOKENS_PER_STEP
        steps += 1
    assert guessed == prompt[20:24] and steps == 9

    probes, measure = [], NgramIndex.match_length
    monkeypatch.setattr(NgramIndex, "match_length", lambda *given: probes.append(1) or measure(*given))
    job.output.append(49 - prompt[20])
    assert guess(job, 1) and 0 < len(probes) <= len(NGRAM_TOKENS) * MAX_PROBES


def test_an_answer_that_outgrows_its_index_keeps_its_earliest_matches():
    job = job_with(FILE)
    for start in range(1000, 3000, 50):
        job.output += range(start, start + 50)
        guess(job)
    job.output += FILE[:3]
    assert guess(job) == FILE[3:7]


def test_the_index_is_counted_in_request_memory_and_does_without_if_memory_is_short():
    memory, prompt = RequestMemory(2**20), [*range(12_000), 0]
    first, second = (job_with(prompt, lookup=Evictable(memory)) for _ in range(2))
    tracemalloc.start()
    assert guess(first) == [1, 2, 3, 4]
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(prompt) * BYTES_PER_TOKEN < memory.evictable_bytes == pytest.approx(kept_bytes, rel=0.05)
    assert guess(second) == []
    first.lookup.drop()
    assert memory.evictable_bytes == 0 and guess(second) == [1, 2, 3, 4]


def test_the_index_gives_way_to_a_request_and_returns_after_it():
    memory = RequestMemory(2**20)
    job = job_with([*range(10_000), 0], lookup=Evictable(memory))
    assert guess(job) == [1, 2, 3, 4]
    with Charge(memory, "large") as charge:
        charge.take(800_000)
        assert job.lookup.value is None and memory.evictable_bytes == 0 and guess(job) == []
    assert guess(job) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "sampling",
    [GREEDY, Sampling(temperature=0.7, presence_penalty=1.5, frequency_penalty=0.5, logit_bias={FILE[30]: -30.0})],
    ids=["greedy", "with noise, penalties and a bias"],
)
def test_a_copy_taken_as_one_chain_is_ranked_and_learnt_from_as_it_is_token_by_token(sampling):
    text, runs = [*FILE[:25], 7, FILE[24], *FILE[25:], *range(200, 320)], []
    for keeps_chain in (True, False):
        job, acceptance, nodes, chains = job_with([*text, 0, text[0]]), Acceptance(), [], 0
        job.sampling, rest = sampling, [*text[1:45], 9, *text[46:150]]
        while len(rest) > 8:
            NgramProposer().propose([proposal := Proposal(job, 7, acceptance)], None)
            chains += proposal.chain is not None
            proposal.chain = proposal.chain if keeps_chain else None
            nodes += (ranked := [*ranked_nodes([proposal], {job: 7}, 7)])
            proposal.learn(new := rest[: 1 + accepted_count(ranked, job, rest)])
            job.output_counts.update(new)
            job.output, rest = job.output + new, rest[len(new) :]
        assert chains > 10
        runs.append(nodes)
    assert [node[1:3] for node in runs[0]] == [node[1:3] for node in runs[1]]
    assert [node.chance for node in runs[0]] == pytest.approx([node.chance for node in runs[1]], rel=1e-3)
