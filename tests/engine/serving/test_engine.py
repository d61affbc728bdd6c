"""The engine on a real event loop and the real kernels, without HTTP."""

import math
import threading
from functools import partial

import anyio
import numpy as np
import pytest
from structlog.testing import capture_logs

from engine import Delta, Engine, EngineSettings, MemoryLimit, Request, Sampling, StartupError, Trouble, Unserved, plan
from engine.backends.cpu.device import CpuDevice
from engine.memory.host import host_capacity
from engine.scheduling.planner import StepPlanner
from engine.units import MIB
from testkit.models.llama import VOCAB_SIZE, write_llama
from testkit.models.qwen import write_qwen
from testkit.reader import logits_of

pytestmark = pytest.mark.anyio

on_cpu = partial(EngineSettings, device="cpu")

GREEDY = Sampling(temperature=0)
SEEDED = Sampling(temperature=1.1, top_k=200, top_p=0.98, frequency_penalty=0.3, repeat_penalty=1.1, seed=7)
TOPICS = ["rivers", "the moon", "bread", "chess", "a lighthouse", "winter", "bees", "trains"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def answer(engine, prompt, max_tokens, sampling=GREEDY, top_logprobs=0):
    """The tokens with their log-probabilities, which show a difference in the last bit, and the report."""
    options = {"max_tokens": max_tokens, "sampling": sampling, "top_logprobs": top_logprobs, "ignore_eos": True}
    async with engine.generate(Request(id="test", prompts=[prompt], **options)) as reply:
        tokens = [logprob async for event in reply if isinstance(event, Delta) for logprob in event.logprobs]
        return tokens, reply.report()


async def all_at_once(engine, cases):
    results = [None] * len(cases)

    async def ask(index):
        results[index] = await answer(engine, *cases[index])

    async with anyio.create_task_group() as tasks:
        for index in range(len(cases)):
            tasks.start_soon(ask, index)
    return results


async def test_tokens_are_equal_alone_among_seven_others_in_any_chunks_and_preempted(smollm_135m):
    def load(**options):
        return Engine.load(on_cpu(model=str(smollm_135m), **options)).running()

    async with load() as engine:
        messages = [f"Write about {topic}. " + "Take your time. " * 2 * index for index, topic in enumerate(TOPICS)]
        prompts = [engine.template.encode([{"role": "user", "content": message}]) for message in messages]
        cases = [(prompt, 170, SEEDED if index % 2 else GREEDY) for index, prompt in enumerate(prompts)]
        alone = [(await answer(engine, *case))[0] for case in cases]
        assert [tokens for tokens, _ in await all_at_once(engine, cases)] == alone
        assert len({tuple(logprob.token for logprob in tokens) for tokens in alone}) == len(cases)

    for chunk, threads in ((1, 2), (13, 1), (64, 3)):
        async with load(ubatch_size=chunk, threads=threads) as engine:
            short = [(prompt, 20, sampling) for prompt, _, sampling in cases]
            assert [tokens for tokens, _ in await all_at_once(engine, short)] == [tokens[:20] for tokens in alone]

    async with load(memory=(MemoryLimit(160 * MIB),)) as engine:
        squeezed = await all_at_once(engine, cases)
        assert [tokens for tokens, _ in squeezed] == alone
        preempted = [index for index, (_, report) in enumerate(squeezed) if report.states.count("PREFILL") > 1]
        assert {index % 2 for index in preempted} == {0, 1}, "both a greedy and a seeded request must be preempted"
        [memory] = engine.status().memory
        assert memory.peak_bytes <= 160 * MIB
        assert memory.items.keys() - {"cache"} == {"target", "rounding"}


@pytest.mark.slow
async def test_a_hybrid_gives_equal_tokens_alone_and_preempted(tmp_path):
    path = write_qwen(tmp_path / "hybrid.gguf", "qwen35moe", weight_type="Q8_0", layers=2, kv_heads=4, head_dim=256)
    cases = [(list(range(index, 40 + 3 * index)), 200, SEEDED if index % 2 else GREEDY) for index in range(4)]
    async with Engine.load(on_cpu(model=str(path))).running() as engine:
        alone = [(await answer(engine, *case))[0] for case in cases]
    async with Engine.load(on_cpu(model=str(path), memory=(MemoryLimit(4 * MIB),))).running() as engine:
        squeezed = await all_at_once(engine, cases)
        assert engine.status().memory[0].items.keys() - {"cache"} == {"target", "rounding"}
    assert [tokens for tokens, _ in squeezed] == alone
    assert any(report.states.count("DECODING") > 1 for _, report in squeezed), "no stream was preempted"


async def test_penalties_bias_and_logprobs_follow_their_definitions(tiny_model):
    prompt = list(range(40, 110))
    sampling = Sampling(
        temperature=0, presence_penalty=-0.9, frequency_penalty=0.25, repeat_penalty=1.3, logit_bias={45: 2.0, 200: 1.5}
    )
    async with Engine.load(on_cpu(model=str(tiny_model))).running() as engine:
        picked, _ = await answer(engine, prompt, 90, sampling, top_logprobs=3)
    tokens = prompt + [logprob.token for logprob in picked]
    all_logits = logits_of(tiny_model, CpuDevice(), tokens)
    for at, logprob in enumerate(picked, len(prompt)):
        raw = all_logits[at - 1].astype(float)
        logits, recent = raw.copy(), tokens[at - 64 : at]
        logits[recent] = np.where(raw[recent] > 0, raw[recent] / 1.3, raw[recent] * 1.3)
        counts = np.bincount(tokens[len(prompt) : at], minlength=VOCAB_SIZE)
        logits += 0.9 * (counts > 0) - 0.25 * counts
        logits[[45, 200]] += [2.0, 1.5]
        assert logprob.token == logits.argmax()
        assert logprob.logprob == pytest.approx(raw[logprob.token] - math.log(np.exp(raw).sum()), abs=1e-5)
        assert [top.token for top in logprob.top] == np.argsort(-raw)[:3].tolist()
    assert len(set(tokens[len(prompt) :])) < 80, "the penalties need repeats to act on"


@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_suppressed_tokens_are_never_sampled_whatever_the_bias(tmp_path, temperature):
    suppressed = [*range(2, VOCAB_SIZE), VOCAB_SIZE + 5]
    model = write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": suppressed})
    sampling = Sampling(temperature=temperature, logit_bias={0: -1e9, 1: -1e9, 45: 100}, presence_penalty=1, seed=1)
    async with Engine.load(on_cpu(model=str(model))).running() as engine:
        picked, _ = await answer(engine, [40, 41], 8, sampling)
    assert len(picked) == 8 and {logprob.token for logprob in picked} <= {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "failure", "trouble"),
    [("run", RuntimeError("broken"), Trouble.FAULT), ("allocate", MemoryError("none"), Trouble.MEMORY_TAKEN)],
)
async def test_a_failure_of_the_device_ends_one_request_and_the_next_is_served(
    tiny_model, monkeypatch, method, failure, trouble
):
    def fail(*arguments):
        raise failure

    async with Engine.load(on_cpu(model=str(tiny_model))).running() as engine:
        before, _ = await answer(engine, [1, 2, 3], 5)
        with monkeypatch.context() as patch, pytest.raises(Unserved) as caught:
            patch.setattr(CpuDevice, method, fail)
            await answer(engine, [1, 2, 3], 5)
        assert caught.value.trouble is trouble
        assert engine.status().memory[0].items.keys() - {"cache"} == {"target", "rounding"}
        assert (await answer(engine, [1, 2, 3], 5))[0] == before


async def test_leaving_the_engine_ends_open_requests_and_returns_every_byte(tiny_model):
    engine = Engine.load(on_cpu(model=str(tiny_model)))
    request = engine.generate(Request(id="open", prompts=[[1]], ignore_eos=True))
    with capture_logs() as trace:
        async with engine.running():
            reply = await request.__aenter__()
    with pytest.raises(Unserved, match="shutting down"):
        async for _ in reply:
            pass
    assert [event["to_state"] for event in trace if event["event"] == "transition"][-2:] == ["REPARK", "FAILED"]
    assert engine.status().memory[0].leased_bytes == 0


async def test_an_answer_that_no_one_reads_is_bounded_and_then_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr("engine.serving.reply.MAX_UNREAD", 210)
    request, events = Request(id="unread", prompts=[[1]], n=3, ignore_eos=True, top_logprobs=20), []
    async with Engine.load(on_cpu(model=str(tiny_model))).running() as engine, engine.generate(request) as reply:
        await reply.over.wait()
        with pytest.raises(Unserved) as caught:
            async for event in reply:
                events.append(event)
    assert caught.value.trouble is Trouble.UNREAD and len(events) == 11


async def test_steps_go_on_while_the_event_loop_is_held_up(tiny_model, monkeypatch):
    may_run, runs, run = threading.Event(), threading.Semaphore(0), CpuDevice.run

    def run_when_told(*arguments):
        assert may_run.wait(30)
        runs.release()
        return run(*arguments)

    monkeypatch.setattr(CpuDevice, "run", run_when_told)
    request = Request(id="held", prompts=[[1]], max_tokens=20, ignore_eos=True, top_logprobs=0, draft_budget=0)
    async with Engine.load(on_cpu(model=str(tiny_model))).running() as engine, engine.generate(request) as reply:
        may_run.set()
        assert all(runs.acquire(timeout=30) for _ in range(20))
        assert sum([len(event.logprobs) async for event in reply if isinstance(event, Delta)]) == 20


async def test_a_stream_is_priced_only_when_it_needs_a_page_and_its_steps_are_counted(tiny_model, monkeypatch):
    pricings, largest = [], StepPlanner.largest
    async with Engine.load(on_cpu(model=str(tiny_model), no_draft=True)).running() as engine:
        monkeypatch.setattr(
            StepPlanner, "largest", lambda *given, **state: pricings.append(1) or largest(*given, **state)
        )
        await answer(engine, [1, 2, 3], 200)
        work = engine.status().work
    assert len(pricings) == 3 + 3, "the look in the cache, the prompt and the first to decode; then each further page"
    assert work.steps == 200 and 0 < work.device_s < work.busy_s


async def test_shutdown_does_not_wait_for_a_long_step(smollm_135m):
    async with Engine.load(on_cpu(model=str(smollm_135m), ubatch_size=8192, threads=1)).running() as engine:
        async with engine.generate(Request(id="long", prompts=[[100] * 8000])) as reply:
            await engine.drain(0)
            with pytest.raises(Unserved, match="shutting down"):
                await reply.receive()
        assert reply.jobs[0].computed_tokens == 0, "the step ran to its end"


def test_a_budget_beyond_what_is_free_is_cut_with_a_notice(tiny_model):
    with capture_logs() as log:
        engine = Engine.load(on_cpu(model=str(tiny_model), memory=(MemoryLimit(2**50),)))
    assert engine.status().memory[0].budget_bytes < host_capacity().total_bytes
    assert "--memory is 1048576.00 GiB, but only" in log[0]["message"]


def test_start_up_fails_only_when_not_even_a_short_request_fits(tiny_model):
    def settings(nbytes):
        return on_cpu(model=str(tiny_model), memory=(MemoryLimit(nbytes),))

    min_bytes = plan(settings(1), 1, 1).peak_bytes
    assert Engine.load(settings(min_bytes)).max_prompt_tokens > 0
    with pytest.raises(StartupError, match=r"even a short request needs .* raise --memory to 3MiB"):
        Engine.load(settings(min_bytes - 1))


def test_a_vocabulary_that_is_not_the_embeddings_is_refused(tmp_path):
    path = write_llama(tmp_path / "odd.gguf", tied=True, tensors={"token_embd.weight": np.ones((100, 64))})
    with pytest.raises(StartupError, match="272 tokens, but embeddings for 100"):
        Engine.load(on_cpu(model=str(path)))


async def test_memory_refused_after_recurrent_state_has_advanced_costs_only_a_preemption(tmp_path, monkeypatch):
    path, runs, run = write_qwen(tmp_path / "hybrid.gguf", "qwen35", mtp=True), [], CpuDevice.run

    def refuse_the_first_followup(*arguments):
        runs.append(arguments)
        if len(runs) == 2:
            raise MemoryError("no room for a graph")
        run(*arguments)

    async with Engine.load(on_cpu(model=str(path), draft="mtp")).running() as engine:
        expected, _ = await answer(engine, range(30), 20)
        monkeypatch.setattr(CpuDevice, "run", refuse_the_first_followup)
        tokens, report = await answer(engine, range(30), 20)
    assert tokens == expected and report.states.count("PREFILL") == 2


async def test_unread_output_ends_sooner_when_the_allowance_is_used_up(tiny_model):
    request = Request(id="unread", prompts=[[1]], ignore_eos=True, top_logprobs=20, max_tokens=1000)
    engine = Engine.load(on_cpu(model=str(tiny_model), request_memory=2**20))
    async with engine.running(), engine.generate(request) as reply:
        await reply.over.wait()
        with pytest.raises(Unserved) as caught:
            reply.raise_if_unserved()
    assert caught.value.trouble is Trouble.UNREAD
    assert 2**20 < engine.request_memory.peak_bytes < 1.1 * 2**20
