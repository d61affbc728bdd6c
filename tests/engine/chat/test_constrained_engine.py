"""Constraints on the real engine and kernels."""

import json
from collections import Counter
from dataclasses import replace

import anyio
import jsonschema
import pytest
from llguidance import LLParserLimits
from structlog.testing import capture_logs

from engine import Chat, Delta, Engine, EngineSettings, MemoryLimit, Message, Sampling, Tool, Unserved
from engine.speculation.pace import Pace
from engine.units import MIB
from testkit.models.llama import write_llama
from tests.engine.chat.answers import gathered
from tests.engine.chat.schemas import SCHEMAS, WORD, record
from tests.engine.chat.templates import XML

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROWS = {"type": "array", "items": record(kind={"enum": ["apple", "apricot", "pear"]}, note=WORD), "minItems": 30}


def running(model, **options):
    return Engine.load(EngineSettings(model=str(model), device="cpu", threads=1, **options)).running()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its tags are plain text, of several tokens each."""
    return write_llama(tmp_path_factory.mktemp("models") / "thinker.gguf", chat_template=XML, kv_heads=4, head_dim=128)


def request_for(engine, question="Hello", *, seed=0, max_tokens=300, n=1, **options):
    request = engine.chats.request("test", Chat(messages=[Message("user", question)], **options))
    return replace(request, max_tokens=max_tokens, n=n, sampling=Sampling(seed=seed, temperature=0.8))


async def all_at_once(engine, requests):
    """The events and the report of each."""
    results = [None] * len(requests)

    async def ask(index):
        async with engine.generate(requests[index]) as reply:
            results[index] = [event async for event in reply], reply.report()

    async with anyio.create_task_group() as tasks:
        for index in range(len(requests)):
            tasks.start_soon(ask, index)
    return results


async def test_100_sampled_replies_are_valid_or_end_with_length(smollm_135m, record_property):
    async with running(smollm_135m) as engine:
        requests = [
            request_for(engine, question, schema=schema, n=10, max_tokens=48) for question, schema in SCHEMAS.items()
        ]
        results = await all_at_once(engine, requests)
    reasons = Counter()
    for schema, (events, _) in zip(SCHEMAS.values(), results, strict=True):
        for choice in range(10):
            (_, text), (_, reason) = gathered(event for event in events if event.choice == choice)
            reasons[reason] += 1
            if reason != "length":
                jsonschema.validate(json.loads(text), schema)
    record_property("reasons", dict(reasons))
    assert reasons["stop"] + reasons["length"] == 100 and reasons["stop"] > 50


async def test_tokens_are_equal_alone_batched_drafted_and_preempted(thinker, monkeypatch):
    monkeypatch.setattr(Pace, "is_ready", True)
    monkeypatch.setattr(Pace, "min_chance", lambda *_: 0.0)
    monkeypatch.setattr(Pace, "nodes_worth_verifying", lambda _, streams, chances, drafting_s: len([*chances]))
    calling = {"tools": [Tool("store", parameters=record(rows=ROWS))], "tool_choice": "required"}

    async def tokens(engine, *indices):
        kinds = [{"schema": ROWS, "reasoning_budget": 9}, calling | {"reasoning_budget": 20}, {"reasoning_budget": 5}]
        requests = [request_for(engine, seed=index, **kinds[index % 3]) for index in indices]
        results = await all_at_once(engine, [replace(each, top_logprobs=0, ignore_eos=True) for each in requests])
        picks = [
            [event.logprobs for event in events if isinstance(event, Delta) and event.logprobs] for events, _ in results
        ]
        return picks, [report for _, report in results]

    async with running(thinker, no_draft=True, no_prefix_cache=True) as engine:
        alone = [(await tokens(engine, index))[0][0] for index in range(6)]
        assert (await tokens(engine, *range(6)))[0] == alone
    async with running(thinker) as engine:
        drafted, reports = await tokens(engine, *range(6))
        assert drafted == alone
        assert all(0 < reports[index].draft.accepted < reports[index].draft.proposed for index in (0, 1, 3, 4))
    async with running(thinker, memory=(MemoryLimit(6 * MIB),)) as engine:
        squeezed, reports = await tokens(engine, *range(6))
        assert squeezed == alone
        assert any(reports[index].states.count("PREFILL") > 1 for index in (0, 1, 3, 4))


async def test_a_budget_ends_the_thought_and_the_schema_then_holds(thinker):
    async with running(thinker) as engine:
        [(events, report)] = await all_at_once(engine, [request_for(engine, schema=WORD, reasoning_budget=12)])
        closing_tokens = len(engine.tokenizer.encode("</think>"))
    (first, _), (_, text), finish = gathered(events)
    assert (first, finish) == ("thought", ("finish", "stop")) and isinstance(json.loads(text), str)
    assert 12 <= report.reasoning_tokens - closing_tokens <= 15


async def text_before_the_error(engine, request):
    text = ""
    with pytest.raises(Unserved) as caught:
        async with engine.generate(request) as reply:
            async for event in reply:
                text += event.text if isinstance(event, Delta) else ""
    assert caught.value.trouble == "grammar_failed"
    return text


async def test_a_grammar_that_grows_too_costly_fails_its_own_request(tiny_model, monkeypatch):
    async with running(tiny_model) as engine:
        neighbour = request_for(engine, schema=ROWS)
        monkeypatch.setattr("engine.chat.guidance._LIMITS", LLParserLimits(max_lexer_states=150))
        costly = request_for(engine, schema={"type": "string", "minLength": 1000})
        [(alone, _)] = await all_at_once(engine, [neighbour])
        with capture_logs() as logs:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(text_before_the_error, engine, costly)
                [(beside, _)] = await all_at_once(engine, [neighbour])
    assert beside == alone
    assert {entry["event"] for entry in logs} & {"grammar_failed", "fault", "request_failed"} == {"grammar_failed"}


async def test_draft_tokens_never_make_a_grammar_give_up_sooner(tiny_model, monkeypatch):
    monkeypatch.setattr(Pace, "is_ready", True)
    monkeypatch.setattr(Pace, "min_chance", lambda *_: 0.0)
    monkeypatch.setattr(Pace, "nodes_worth_verifying", lambda _, streams, chances, drafting_s: len([*chances]))
    monkeypatch.setattr("engine.chat.guidance._LIMITS", LLParserLimits(max_lexer_states=300))
    async with running(tiny_model) as engine:
        for seed in range(3):
            sampling, texts = Sampling(seed=seed, logit_bias=dict.fromkeys(b"abc", 30)), []
            for width in (0, 15):
                costly = request_for(engine, schema={"type": "string", "minLength": 1000})
                texts.append(
                    await text_before_the_error(engine, replace(costly, sampling=sampling, draft_budget=width))
                )
            plain, drafted = texts
            assert len(plain) > 5 and drafted.startswith(plain)
