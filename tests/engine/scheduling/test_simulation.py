"""`SEEDS=17:18` replays one run, and `make simulate` runs many more."""

import os
from collections import Counter

import pytest

from engine.errors import StateSpoiled, Trouble
from engine.execution.executor import Executor
from engine.execution.sampling import SamplingBatch
from engine.memory.pages import PagePool, Window
from engine.memory.pool import MemoryPool
from engine.memory.transfer import Lane, Span
from engine.prefixes.store import CacheStore
from engine.scheduling import planner, sharing
from engine.scheduling.admission import Admission, Start
from engine.scheduling.job import Exit, Job, Step
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.repeated_step import RepeatedStep
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.shortage import Shortage
from statemachine import TRANSITIONS, Event, State
from tests.engine.scheduling.simulation.actors import FLAWS
from tests.engine.scheduling.simulation.devices import Broken, FakeBuffer
from tests.engine.scheduling.simulation.footprints import FOOTPRINTS
from tests.engine.scheduling.simulation.world import Simulation
from tests.engine.scheduling.test_moves import scene

pytestmark = pytest.mark.slow


USUAL_SEEDS = {"cpu": "0:120", "cuda": "20:60", "erratic": "0:24"}  # For each footprint.
REQUESTS = 50
TRIED_ELSEWHERE = (State.REPARK, State.ENCODING)  # A scene cancels in the first, and the runs with images in the other.
LARGE_EVERY = 100  # Seeds. Such a run takes as long as all those between.


def seeds_of(usual):
    return range(*map(int, os.environ.get("SEEDS", usual).split(":")))


def simulate(model_of, seeds, drafter, footprint, cards=1):
    """Run each seed on its model, and return a count of all that happened."""
    seen = Counter()
    for seed in seeds:
        try:
            simulation = Simulation.of_seed(model_of(seed), seed, drafter if seed % 2 else None, footprint, cards).run(
                REQUESTS
            )
        except Exception as error:
            error.add_note(f"Replay with SEEDS={seed}:{seed + 1}")
            raise
        seen += simulation.seen + Counter(
            compaction=simulation.device.compactions, rollback=simulation.device.followups
        )
        seen["requests"] += len(simulation.clients)
    print(footprint, {str(name): count for name, count in sorted(seen.items())})
    return seen


@pytest.mark.timeout(0)
@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_the_promises_hold_after_every_step(model, hybrid, drafted, drafter, large, footprint):
    seeds = seeds_of(USUAL_SEEDS[footprint])
    seen = simulate(
        lambda seed: large if seed % LARGE_EVERY == 1 else (model, hybrid, drafted)[seed % 3], seeds, drafter, footprint
    )
    if len(seeds) >= 120:
        hard_cases = {"rollback", "preempt", "compaction", "sleep", "cache hit", State.DONE}
        hard_cases |= set(Trouble) - {Trouble.UNREAD}
        hard_cases |= {f"left in {state}" for state in TRANSITIONS if state not in TRIED_ELSEWHERE}
        hard_cases |= {f"{move} {role}" for move in ("park", "unpark") for role in ("target", "draft", "drafter")}
        hard_cases |= {"accepted beside a prompt", "lookup without its draft"}
        hard_cases |= {"clamp chunk_tokens", "clamp draft_width", "evict host", "evict nowhere"}
        hard_cases |= {"failed allocation", "failed copy", "failed launch", "failed read", "logged proposer_failed"}
        hard_cases |= {"passed", "preempt for gave_way", "served after memory returned"}
        hard_cases |= {"read whole", "too long to read whole", "prompt logprob after preemption"}
        hard_cases |= {"step beside a paused job", "stream waited", "read from disk", "damaged entry"}
        hard_cases |= {f"{lane.name.lower()} failed" for lane in Lane} | {"disk_write lost its source"}
        hard_cases |= {"eviction given up", "host given up", "host lost its source", "disk_read given up"}
        hard_cases |= {f"failed {flaw}" for flaw in FLAWS} | {"history read", "history rebuilt", "history gave way"}
        assert not hard_cases - set(seen), "the simulation does not reach these"


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("footprint", "usual_seeds"), [("cpu", "0:30"), ("cuda", "30:39")])
def test_the_promises_hold_with_sliding_windows(windowed, drafter, footprint, usual_seeds):
    seeds = seeds_of(usual_seeds)
    seen = simulate(lambda seed: windowed[seed % 3], seeds, drafter, footprint)
    if len(seeds) >= 30:
        hard_cases = {"rollback", "preempt", "compaction", "cache hit", "evict host", "clamp chunk_tokens"}
        assert not {*hard_cases, "read from disk"} - set(seen)


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("footprint", "usual_seeds"), [("cpu", "0:18"), ("cuda", "18:24")])
def test_the_promises_hold_with_images(seeing, drafter, footprint, usual_seeds):
    seen = simulate(lambda seed: seeing[seed % 3], seeds := seeds_of(usual_seeds), drafter, footprint)
    if len(seeds) >= 18:
        hard_cases = {"encoded in ENCODING", "encoded in PREFILL", "encoded after a cached image", "left in ENCODING"}
        hard_cases |= {"encoded beside other jobs", "encoded with the target parked", "park encoder", "unpark encoder"}
        hard_cases |= {"image over the chunk", "preempt", "rollback", "read from disk", Trouble.NEVER_FITS}
        assert not hard_cases - set(seen), "the simulation does not reach these"


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("cards", "footprint", "usual_seeds"), [(2, "cpu", "0:9"), (3, "cuda", "9:12")])
def test_the_promises_hold_on_several_cards(deep, drafter, cards, footprint, usual_seeds):
    seen = simulate(lambda seed: deep[seed % 3], seeds := seeds_of(usual_seeds), drafter, footprint, cards)
    if len(seeds) >= 9:
        hard_cases = {"rollback", "preempt", "cache hit", "evict host", "sleep", "park draft", "park target"}
        hard_cases |= {"read from disk", "step beside a paused job", "history read"}
        assert not hard_cases - set(seen), "the simulation does not reach these"


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("footprint", "usual_seeds"), [("cpu", "0:15"), ("cuda", "15:18")])
def test_the_promises_hold_with_an_exact_tail(tailed, drafter, footprint, usual_seeds):
    seen = simulate(lambda seed: tailed[seed % 3], seeds := seeds_of(usual_seeds), drafter, footprint)
    if len(seeds) >= 15:
        assert not {"rollback", "preempt", "compaction", "cache hit", "evict host"} - set(seen)


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("footprint", "usual_seeds"), [("cpu", "0:16"), ("cuda", "16:18")])
def test_the_promises_hold_for_embeddings(embedders, footprint, usual_seeds):
    seen = simulate(lambda seed: embedders[seed % 2], seeds := seeds_of(usual_seeds), None, footprint)
    if len(seeds) >= 16:
        hard_cases = {State.DONE, Trouble.NEVER_FITS, Trouble.CONTEXT_EXCEEDED, "preempt", "cache hit", "sleep"}
        assert not {*hard_cases, "left in PREFILL", "out_of_memory"} - set(seen)


def test_the_promises_hold_when_answers_widen_their_drafts(hybrid, drafted, monkeypatch):
    """Every full step counts as a copy, whatever the budget."""
    widen, widened = Job.widen, set()

    def always_widen(job, width):
        job.may_widen = job.draft.requested_width < width
        widened.add(job)
        widen(job, width)

    monkeypatch.setattr(Job, "widen", always_widen)
    monkeypatch.setattr("engine.speculation.speculator.COPYING_CHANCE", 0)
    simulate(lambda seed: (hybrid, drafted)[seed % 2], seeds_of("0:4"), None, "cpu")
    assert len(widened) > 10


def test_an_encoders_input_that_is_cut_into_chunks_is_caught(embedders, monkeypatch):
    monkeypatch.setattr(sharing, "_share_whole", lambda jobs, chunk: Step({jobs[0]: min(jobs[0].pending_tokens, 7)}))
    with pytest.raises(AssertionError, match="only a part of an input"):
        Simulation.of_seed(embedders[0], 0).run(REQUESTS)


def test_a_tail_that_slides_over_its_sinks_is_caught(tailed, monkeypatch):
    slide = Window.slide
    monkeypatch.setattr(Window, "slide", lambda self, dropped_pages, sink_pages: slide(self, dropped_pages, 0))
    with pytest.raises(AssertionError, match="a window lost a token"):
        simulate(lambda seed: tailed[seed % 3], range(15), None, "cpu")


def sliding_without_moving_pages(self, dropped_pages, sink_pages):
    self.dropped_pages = dropped_pages


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (Window, "slide", sliding_without_moving_pages, "a window lost a token"),
        (MemoryPool, "shrink_windows", lambda *arguments: None, "was not admitted"),
    ],
    ids=["pages not moved", "spare pages kept"],
)
def test_a_planted_bug_in_windows_is_caught(windowed, monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        simulate(lambda seed: windowed[seed % 3], range(30), None, "cpu")


def test_a_run_replays_from_its_seed(model):
    first, again, other = (Simulation.of_seed(model, seed).run(10).trace for seed in (1, 1, 2))
    assert first == again != other


def test_repeating_a_step_decides_what_pricing_it_anew_would(model, hybrid, drafted, windowed, drafter, monkeypatch):
    def traces():
        models = (model, hybrid, drafted, *windowed)
        runs = (Simulation.of_seed(models[seed % 6], seed, drafter if seed % 2 else None) for seed in range(12))
        return [simulation.run(20).trace for simulation in runs]

    answers, suits = [], RepeatedStep.suits
    monkeypatch.setattr(RepeatedStep, "suits", lambda *given: answers.append(suits(*given)) or answers[-1])
    repeated = traces()
    assert set(answers) == {True, False}
    monkeypatch.setattr(RepeatedStep, "suits", lambda *given: False)
    assert traces() == repeated


def newest_prompt_only(jobs, chunk_tokens, *limits, share=sharing.share):
    streams = [job for job in jobs if job.machine.state is State.DECODING]
    return share(streams + [job for job in jobs if job not in streams][-1:], chunk_tokens, *limits)


def any_step_will_do(self, jobs, **state):
    return sharing.share(jobs, 32), 32


def test_a_step_that_is_not_priced_is_caught(hybrid, monkeypatch):
    """Random runs seldom outgrow memory once admitted, so these two streams are made to."""
    monkeypatch.setattr(planner.StepPlanner, "largest", any_step_will_do)
    simulation = scene(hybrid, memory_mib=11)
    with pytest.raises(AssertionError, match="was not admitted"):
        for _ in range(2):
            simulation.submit(100, 500, stops=False)
        simulation.finish()


def only_while_idle(self, job, why, dismiss=Scheduler.dismiss):
    if why.cause != "client_left" or self.lifecycle.in_flight is None:
        dismiss(self, job, why)


def test_admission_that_prices_only_the_first_step_is_caught(model, hybrid, drafted, drafter, monkeypatch):
    monkeypatch.setattr(planner, "fallback_shapes", lambda *arguments: ())
    with pytest.raises(AssertionError, match="preempted before any step"):
        for seed in range(20, 60):
            chosen = (model, hybrid, drafted)[seed % 3]
            Simulation.of_seed(chosen, seed, drafter if seed % 2 else None, "erratic").run(REQUESTS)


def forgetting_that_state_advanced(self, step, run=Executor.run):
    try:
        return run(self, step)
    except StateSpoiled as error:
        raise MemoryError(*error.args) from None


def test_a_step_that_is_run_again_after_its_state_has_advanced_is_caught(hybrid, monkeypatch):
    monkeypatch.setattr(Executor, "run", forgetting_that_state_advanced)
    with pytest.raises(AssertionError, match="the answer changed"):
        for seed in range(60):
            Simulation.of_seed(hybrid, seed).run(REQUESTS)


def letting_the_grammar_raise(self, job, row, *tree, add=SamplingBatch.add):
    add(self, job, row, *tree)
    if failure := job.failure:
        job.failure = None
        raise failure if isinstance(failure, Broken) else Broken(failure)


def calling_it_length(self, owner, error, end_request=Lifecycle.end_request):
    if error.trouble is Trouble.GRAMMAR_FAILED and all(job.output for job in owner.jobs):
        for job in owner.jobs:
            self.dismiss(job, Exit(Event.FINISHED, "length"))
    else:
        end_request(self, owner, error)


def failing_every_request(self, owner, error):
    for job in list(self.running):
        self.end_with_error(job, error)


def never_preempting(self, job, running, protected):
    return Start(job, ()) if self._fits(job, running) else None


def pages_alone(self, holdings):
    self.pages.release([page for held in holdings for page in held.pages])


def one_state_for_all(self, sequences, pages, shape, with_draft=False, cost=MemoryPool.cost):
    return cost(self, 1, pages, shape, with_draft)


@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("release", pages_alone, "recurrent state leaked"),
        ("cost", one_state_for_all, "was not admitted"),
    ],
    ids=["leaked", "not counted"],
)
def test_a_planted_bug_in_recurrent_state_is_caught(hybrid, monkeypatch, name, fault, complaint):
    monkeypatch.setattr(MemoryPool, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(60):
            Simulation.of_seed(hybrid, seed).run(REQUESTS)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (PagePool, "release", lambda self, pages: None, "pages leaked|kv was not admitted"),
        (FakeBuffer, "copy_from", lambda *arguments: None, "the answer changed"),
        (planner, "share", newest_prompt_only, "the oldest request does not advance"),
        (Executor, "_needs_followup", lambda *arguments: False, "the answer changed"),
        (Scheduler, "dismiss", only_while_idle, "a cancel was lost"),
        (Span, "write", lambda *arguments: None, "the answer changed"),
        (CacheStore, "make_room", lambda *arguments, **options: None, "was not admitted"),
        (SamplingBatch, "add", letting_the_grammar_raise, "ended by a neighbour"),
        (Lifecycle, "end_request", failing_every_request, "ended by a neighbour"),
        (Lifecycle, "end_request", calling_it_length, "the answer was cut short"),
        (Shortage, "note_step", lambda self: None, "stayed starved"),
        (Admission, "_start", never_preempting, "the first in line was delayed"),
    ],
    ids=[
        "leaked pages",
        "lost copy",
        "starvation",
        "no rollback",
        "lost cancel",
        "lost transfer",
        "no eviction",
        "grammar fails the step",
        "parser fails its neighbours",
        "grammar ends with length",
        "starved for good",
        "slots never given up",
    ],
)
def test_a_planted_bug_is_caught(model, monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(60):
            Simulation.of_seed(model, seed).run(REQUESTS)
