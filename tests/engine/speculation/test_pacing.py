"""What is proposed, and how much of it is verified, on a clock that the test winds."""

import itertools
import random
import statistics
from functools import partial

import pytest

from engine.speculation.acceptance import Acceptance
from engine.speculation.pace import Pace
from engine.speculation.proposal import Candidate, Proposal
from engine.speculation.tree import Tree, ranked_nodes
from testkit.drafting import Coach, Rig
from testkit.models.llama import VOCAB_SIZE

COSTS = {"card": lambda rows: 1 + rows / 50, "processor": lambda rows: max(1, rows / 2.5)}


@pytest.fixture
def admitted(files, cpu):
    """Makes a job that holds these tokens."""
    with Rig(files["dense"], cpu) as rig:

        def admit(tokens):
            job = rig.submit(tokens, 50)
            rig.turn()
            job.output.clear()
            return job

        yield admit


def test_a_tree_is_the_likeliest_prefixes(admitted):
    rng, job = random.Random(0), admitted([7])
    levels = [
        sorted((Candidate(token, rng.uniform(0, 0.9)) for token in range(3)), key=lambda each: -each.score)
        for _ in range(4)
    ]
    scores = {(): 1.0}
    for line in (line for depth in range(1, 5) for line in itertools.product(*levels[:depth])):
        tokens = tuple(candidate.token for candidate in line)
        scores[tokens] = scores[tokens[:-1]] * line[-1].score
    tree = Tree.of(job, [*ranked_nodes([Proposal(job, 4, Acceptance(), levels=levels, branches=True)], {job: 22}, 64)])
    assert {(), *paths_of(tree)} == set(sorted(scores, key=scores.get)[-23:])


def paths_of(tree):
    paths = [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def test_a_token_that_both_proposers_offer_is_one_node_and_likelier_than_either_says(admitted):
    job, levels = admitted([7]), [[Candidate(1, 0.5), Candidate(2, 0.3)]]

    def lookup(path):
        return {(): [Candidate(1, 0.5)], (2,): [Candidate(5, 0.9)]}.get(path, [])

    nodes = [*ranked_nodes([Proposal(job, 4, Acceptance(), levels=levels, lookup=lookup)], {job: 9}, 9)]
    assert paths_of(Tree.of(job, nodes)) == [(1,), (2,), (2, 5)]
    assert nodes[0].chance > 0.6 and nodes[1].chance < 0.3


def test_a_drafts_candidates_may_depend_on_their_parent(admitted):
    job, first = admitted([7]), [Candidate(1, 0.5), Candidate(2, 0.3)]
    proposal = Proposal(job, 4, Acceptance(), levels=[first] * 2, after=lambda depth, last: [Candidate(10 * last, 0.5)])
    assert paths_of(Tree.of(job, [*ranked_nodes([proposal], {job: 9}, 9)])) == [(1,), (1, 10), (2,), (2, 20)]


def speed_up(files, cpu, costs, draft_s, right_levels, tokens=300):
    """A step takes `costs(rows)` seconds, and drafting `draft_s`."""
    with Rig(files["dense"], cpu, no_draft=True) as rig:
        truth = rig.submit([1, 2, 3], tokens).output
        rig.finish()

    coach = partial(Coach, truth_of=lambda job: truth, vocabulary=VOCAB_SIZE, right_levels=right_levels)
    with Rig(files["dense"], cpu, draft=str(files["dflash"]), coach=coach, pace=Pace()) as rig:
        run = rig.runner.run

        def run_and_wind(shape, batches, *, followup=False):
            rig.now_s += draft_s if shape.purpose.name == "DRAFT" else costs(len(batches[0].rows)) * (not followup)
            run(shape, batches, followup=followup)

        rig.runner.run = run_and_wind
        job = rig.submit([1, 2, 3], tokens)
        rig.finish()
        assert job.output == truth
        return tokens / rig.now_s


@pytest.mark.parametrize("machine", COSTS)
def test_a_useless_draft_is_paused_before_it_costs_much(files, cpu, machine):
    assert 0.95 < speed_up(files, cpu, COSTS[machine], draft_s=0.4, right_levels=0) < 1


@pytest.mark.slow
@pytest.mark.parametrize("right_levels", [2, 15])
@pytest.mark.parametrize("machine", COSTS)
def test_a_good_draft_gets_most_of_what_it_could(files, cpu, machine, right_levels):
    best = (right_levels + 1) / (COSTS[machine](right_levels + 1) + 0.2)
    assert speed_up(files, cpu, COSTS[machine], draft_s=0.2, right_levels=right_levels) > 0.75 * best


@pytest.mark.parametrize("change", [1 / 5, 5])
def test_the_width_recovers_when_all_steps_become_faster_or_slower(change):
    """As between a deep request and a shallow one. At these chances and costs, two candidates pay best."""
    pace, chances = Pace(), [0.6**depth for depth in range(1, 16)]
    for unit_s in (1, change):
        widths = []
        for _ in range(300):
            widths.append(pace.nodes_worth_verifying(1, chances) if pace.is_ready else 0)
            pace.learn_step(1, 1 + widths[-1], unit_s * (1 + widths[-1] / 4))
        assert statistics.median(widths[100:]) == 2 and widths.count(0) < 20
