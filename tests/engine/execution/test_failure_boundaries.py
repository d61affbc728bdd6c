"""A failure in the middle of a step changes no token, and one in a request's own work ends only that request."""

import itertools
import threading
from dataclasses import replace

import anyio
import pytest
from structlog.testing import capture_logs

from engine import Delta, Engine, EngineSettings, Request, Sampling, Unserved
from engine.backends.runner import Runner
from engine.chat.answer import Answer
from engine.execution import executor
from engine.execution import sampling as drawing
from engine.speculation.ngram import NgramProposer
from engine.speculation.pace import Pace
from engine.speculation.speculator import Speculator
from engine.text import TextStream
from testkit.models.qwen import write_qwen

pytestmark = pytest.mark.anyio

GREEDY = Sampling(temperature=0)
REQUEST = Request(id="good", prompts=[range(40)], max_tokens=24, sampling=GREEDY, top_logprobs=2, ignore_eos=True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("models") / "hybrid.gguf", "qwen35", mtp=True)


@pytest.fixture(autouse=True)
def every_guess_is_verified(monkeypatch):
    monkeypatch.setattr(Pace, "is_ready", True)
    monkeypatch.setattr(Pace, "min_chance", lambda *_: 0.0)
    monkeypatch.setattr(Pace, "nodes_worth_verifying", lambda _, streams, chances, drafting_s: len([*chances]))
    monkeypatch.setattr(Pace, "step_s", lambda *_: 1.0)


def running(model, **options):
    return Engine.load(EngineSettings(model=str(model), device="cpu", threads=1, **options)).running()


async def logprobs_of(engine, request):
    async with engine.generate(request) as reply:
        return [logprob async for event in reply if isinstance(event, Delta) for logprob in event.logprobs]


async def side_by_side(engine, *requests):
    """Return each request's tokens, or its error."""
    results = {}

    async def ask(request):
        try:
            results[request.id] = await logprobs_of(engine, request)
        except Unserved as error:
            results[request.id] = error

    async with anyio.create_task_group() as tasks:
        for request in requests:
            tasks.start_soon(ask, request)
    return [results[request.id] for request in requests]


def fail_once(monkeypatch, owner, name, error, *, at_call):
    calls, usual = itertools.count(1), getattr(owner, name)

    def call(*arguments, **options):
        if next(calls) == at_call:
            raise error
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("draft", [{"no_draft": True}, {"draft": "mtp", "budget": 3}], ids=["plain", "drafted"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(executor, "alternatives"), (Runner, "sampled_tokens"), (Runner, "read"), (Speculator, "learn")],
    ids=["top_logprobs", "picks", "any read", "after the followup"],
)
async def test_memory_refused_after_the_device_has_run_changes_no_token(hybrid, monkeypatch, draft, owner, name):
    async with running(hybrid, no_prefix_cache=True, **draft) as engine:
        expected = await logprobs_of(engine, REQUEST)
        for at_call in (1, 2, 3, 6):
            with monkeypatch.context() as patch:
                calls = fail_once(patch, owner, name, MemoryError("planted"), at_call=at_call)
                assert await logprobs_of(engine, REQUEST) == expected
            assert next(calls) > at_call


class BrokenGrammar:
    def mask(self, output, drafted):
        if len(output) >= 3:
            raise ValueError("planted")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["grammar", "penalties", "top_logprobs", "detokeniser", "parser", "parser's end"])
async def test_an_exception_in_one_request_fails_it_alone(hybrid, monkeypatch, part):
    def fail_if(owner, name, condition):
        usual = getattr(owner, name)

        def call(*arguments, **options):
            if condition(*arguments):
                raise ValueError("planted")
            return usual(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    good, bad = replace(REQUEST, max_tokens=100), replace(REQUEST, id="bad", n=2, max_tokens=8)
    async with running(hybrid, draft="ngram") as engine:
        expected = await logprobs_of(engine, good)
        if part == "grammar":
            bad = replace(bad, constraint=BrokenGrammar)
        elif part == "penalties":
            bad = replace(bad, sampling=Sampling(repeat_penalty=1.1))
            monkeypatch.setattr(drawing, "REPEAT_WINDOW_TOKENS", None)
        elif part == "top_logprobs":
            bad = replace(bad, top_logprobs=5)
            fail_if(executor, "alternatives", lambda logits, token, logprob, count: count == 5)
        elif part == "detokeniser":
            bad = replace(bad, sampling=Sampling(logit_bias={77: 100}))
            assert 77 not in [logprob.token for logprob in expected]
            fail_if(TextStream, "push", lambda stream, token: token == 77)
        else:
            fail_if(Answer, "push" if part == "parser" else "end", lambda answer, *_: answer._choice == 1)
        with capture_logs() as logs:
            beside, error = await side_by_side(engine, good, bad)
        assert beside == expected
        assert error.trouble == "internal" and "planted" not in str(error)
        assert await logprobs_of(engine, good) == expected
        assert engine.status().memory[0].items.keys() - {"cache"} == {"target", "rounding"}
    failures = [entry for entry in logs if entry["log_level"] == "error"]
    assert failures and all(each["event"] == "request_failed" and "bad/" in each["request_id"] for each in failures)
    assert "FAILED" in [entry.get("to_state") for entry in logs if entry.get("request_id") == "bad/1"]


async def test_an_exception_in_the_proposer_costs_only_its_draft_tokens(hybrid, monkeypatch):
    async with running(hybrid, draft="ngram") as engine:
        expected = await logprobs_of(engine, REQUEST)
        fail_once(monkeypatch, NgramProposer, "propose", ValueError("planted"), at_call=3)
        with capture_logs() as logs:
            assert await side_by_side(engine, REQUEST, replace(REQUEST, id="other")) == [expected, expected]
    assert [entry["event"] for entry in logs if entry["log_level"] == "error"] == ["proposer_failed"]


async def test_a_large_bias_is_read_once_and_not_for_every_token(tiny_model):
    class CountedBias(dict):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

        def items(self):
            self.reads += 1
            return super().items()

    async with running(tiny_model) as engine:
        for penalty in (0.0, 0.5):
            bias = CountedBias.fromkeys(range(200), 1.0)
            await logprobs_of(
                engine, replace(REQUEST, n=2, sampling=Sampling(logit_bias=bias, presence_penalty=penalty))
            )
            assert 0 < bias.reads <= 2


async def test_the_event_loop_runs_between_requests_that_hang_up_together(tiny_model):
    queued = replace(REQUEST, n=8, max_tokens=None, top_logprobs=None)
    async with running(tiny_model, max_running=1, no_draft=True) as engine:
        may_run, run = threading.Event(), engine._runner.run
        engine._runner.run = lambda *arguments, **options: may_run.wait(60) and run(*arguments, **options)
        async with anyio.create_task_group() as tasks:
            for index in range(20):
                tasks.start_soon(logprobs_of, engine, replace(queued, id=str(index)))
            while len(engine.status().live) < 20 * 8:
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                waiting = [engine.status().requests["IDLE"]]
                while waiting[-1]:
                    await anyio.sleep(0)
                    waiting.append(engine.status().requests["IDLE"])
        may_run.set()
    assert max(before - after for before, after in itertools.pairwise(waiting)) <= 2 * 8
