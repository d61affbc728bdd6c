"""Streams draft while a neighbour's prompt is read, and by lookup while their draft model has no room."""

from functools import partial

import numpy as np
import pytest

from engine.programs.program import Purpose, Shape
from engine.speculation.pace import Pace
from testkit.drafting import GREEDY, Coach, Rig
from testkit.models.deepseek import write_deepseek
from testkit.models.families import write_family
from testkit.models.llama import VOCAB_SIZE
from tests.engine.speculation.test_equality import SEEDED

STREAM = [1, 2, 3]
KVARN = {"cache_type_k": "kvarn4", "cache_type_v": "kvarn4", "kv_tail_tokens": 16}


def prompt_of(tokens):
    return [3 + (tokens + index * index) % 200 for index in range(tokens)]


def coach_for(truths, **options):
    return partial(Coach, truth_of=lambda job: truths[job.prompt_tokens], vocabulary=VOCAB_SIZE, **options)


def overlap(rig, long_tokens, stream_tokens):
    """Start a stream, and then two prompts, the shorter of which ends in a full chunk. Return the jobs and steps."""
    jobs = [rig.submit(STREAM, stream_tokens, SEEDED)]
    rig.turn()
    jobs += [rig.submit(prompt_of(tokens), 4, GREEDY) for tokens in (long_tokens, 9)]
    steps = []
    while step := rig.turn():
        steps.append((step, jobs[0].draft.accepted))
    return jobs, steps


def check_equal_to_plain_decoding(files, device, target, draft, long_tokens, stream_tokens, **options):
    with Rig(files[target], device, no_draft=True, **options) as rig:
        jobs, _ = overlap(rig, long_tokens, stream_tokens)
        expected, truths = [rig.picks[job] for job in jobs], {job.prompt_tokens: job.output for job in jobs}
    with Rig(files[target], device, draft=str(files[draft]), coach=coach_for(truths), **options) as rig:
        jobs, steps = overlap(rig, long_tokens, stream_tokens)
        assert [rig.picks[job] for job in jobs] == expected
        assert max(accepted for step, accepted in steps if step.prompt_rows) > 0


@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        ("dense", "ngram", {}),
        ("dense", "dspark", {}),
        ("wide", "small", KVARN),
        ("hybrid", "dflash", KVARN),
        ("hybrid", "small hybrid", {}),
        ("hybrid", "mtp", {}),
    ],
)
def test_tokens_and_log_probabilities_equal_plain_decoding(files, cpu, target, draft, options):
    check_equal_to_plain_decoding(files, cpu, target, draft, 300, 60, **options)


def test_so_do_those_of_models_with_windows_and_compressed_attention(files, cpu, tmp_path):
    more = {
        "gpt-oss": write_family(tmp_path / "gpt-oss.gguf", "gpt-oss", weight_type="Q8_0"),
        "deepseek": write_deepseek(tmp_path / "deepseek.gguf", weight_type="Q8_0", mtp=True),
    }
    for target, draft in (("gpt-oss", "ngram"), ("deepseek", "mtp")):
        check_equal_to_plain_decoding(files | more, cpu, target, draft, 200, 30)


@pytest.mark.slow
def test_tokens_and_log_probabilities_equal_plain_decoding_on_cuda(files, cuda):
    check_equal_to_plain_decoding(files, cuda, "hybrid", "dflash", 140, 12)


@pytest.mark.parametrize("draft", ["small", "dflash", "mtp"])
def test_the_draft_reads_a_prompt_the_same_beside_trees(files, cpu, draft):
    seen = []
    for stream_width in (0, 7):
        coach = coach_for({len(STREAM): [1] * 9, 150: [1] * 9}, right_levels=0)
        with Rig(files["hybrid"], cpu, draft=str(files[draft]), coach=coach) as rig:
            stream = rig.submit(STREAM, 4, draft_budget=stream_width)
            rig.turn()
            rig.submit(prompt_of(150), 6)
            while stream.exit is None:
                rig.turn()
            assert bool(stream.draft.proposed) == bool(stream_width)
            seen.append(rig.watch_draft())
            rig.finish()
    assert seen[0]
    np.testing.assert_equal(*seen)


def speeds_beside_a_prompt(files, cpu, step_s, right_levels):
    """Return a stream's and a long prompt's speeds, as multiples of theirs without drafts. `step_s` takes the rows."""
    with Rig(files["dense"], cpu, no_draft=True) as rig:
        truth = rig.submit(STREAM, 250).output
        rig.finish()
    coach = coach_for({len(STREAM): truth}, right_levels=right_levels)
    with Rig(files["dense"], cpu, coach=coach, pace=Pace(), ubatch_size=8) as rig:
        run = rig.runner.run

        def run_and_wind(shape, batches, *, followup=False):
            if not followup:
                rig.now_s += step_s(len(batches[0].rows) - 8, shape.purpose is Purpose.VERIFY)
            run(shape, batches, followup=followup)

        stream = rig.submit(STREAM, len(truth))
        rig.turn()
        rig.runner.run, prompt = run_and_wind, rig.submit(prompt_of(400), 1)
        while prompt.pending_tokens > 8:
            rig.turn()
        plain_steps = rig.now_s / step_s(1, False)
        return (len(stream.output) - 1) / plain_steps, prompt.computed_tokens / 8 / plain_steps


STEP_TIMES = {  # By the stream's rows beside a chunk, and whether the followup reruns the chunk's recurrent layers.
    "card": lambda rows, verifies: 1 + rows / 200 + 0.05 * verifies,
    "processor": lambda rows, verifies: 64 + rows + 3 * verifies,
}


@pytest.mark.parametrize("machine", STEP_TIMES)
def test_a_good_draft_speeds_up_the_stream_far_more_than_it_slows_the_prompt(files, cpu, machine):
    stream, prompt = speeds_beside_a_prompt(files, cpu, STEP_TIMES[machine], right_levels=3)
    assert stream > 2.5 and prompt > 0.8


def test_a_draft_that_is_always_wrong_costs_the_prompt_under_a_tenth_of_its_speed(files, cpu):
    """Verifying the whole width would cost it 22%."""
    assert speeds_beside_a_prompt(files, cpu, STEP_TIMES["processor"], right_levels=0)[1] > 0.9


def test_a_token_that_would_pay_for_a_stream_alone_may_not_beside_a_prompt():
    """A row adds a tenth to either kind of step, and the token adds 15% to the stream's speed."""
    alone = Pace()
    for pace in (alone, alone.beside_prompts):
        for rows in (1, 1, 1, 2, 2, 2):
            pace.learn_step(1, rows, 0.9 + rows / 10)
    assert [pace.nodes_worth_verifying(1, [0.15]) for pace in (alone, alone.beside_prompts)] == [1, 0]


def test_short_of_memory_the_width_gives_way_and_not_the_chunk(files, cpu):
    with Rig(files["hybrid"], cpu, budget=64) as rig:
        rig.submit(STREAM, 100)
        rig.turn()
        rig.submit(prompt_of(400), 4)
        ledger, widths = rig.pools[0].ledger, []
        for _ in range(3):
            step = rig.turn()
            widths.append(step.width)
            assert sum(step.rows.values()) == 65 and ledger.leased_bytes <= ledger.budget_bytes
            ledger.budget_bytes = ledger.leased_bytes - 1
        assert widths[0] == 64 > widths[1] > widths[2]


def test_the_lookup_goes_on_while_the_draft_model_is_parked(files, cpu):
    with Rig(files["dense"], cpu, draft=str(files["dflash"]), no_lookup=False, budget=3) as rig:
        job, pool = rig.submit([*range(VOCAB_SIZE)], 40), rig.pools[0]
        while len(job.output) < 3:
            step = rig.turn()
        pages = {kind: step.pages(job, kind) for kind in pool.page_pools}
        pool.ledger.budget_bytes = sum(pool.cost(1, pages, Shape(4, 4, Purpose.VERIFY)).values())
        proposed, step = job.draft.proposed, rig.turn()
        assert rig.events("park", model="draft") and (step.width, job.draft.granted_width) == (3, 0)
        assert job.draft.proposed > proposed
