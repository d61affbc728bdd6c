"""A step's accepted tokens, which are given to the request together."""

import pytest

from engine import Engine, EngineSettings, Request, Sampling
from engine.speculation.pace import Pace

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("ending", ["max_tokens", "end token", "stop token", "stop string"])
async def test_a_drafted_answer_has_the_events_of_a_plain_one(tiny_model, monkeypatch, ending):
    monkeypatch.setattr(Pace, "is_ready", True)
    monkeypatch.setattr(Pace, "nodes_worth_verifying", lambda _, streams, chances, drafting_s: len([*chances]))
    async with Engine.load(EngineSettings(model=str(tiny_model), device="cpu")).running() as engine:
        tokenizer = engine.tokenizer
        first, second = (token for token in range(tokenizer.size) if tokenizer.piece(token) in (b"a", b"b"))
        second = tokenizer.eos if ending == "end token" else second
        # The penalty has the second token overtake the first after some 40 tokens, in the middle of a copy.
        sampling = Sampling(temperature=0, frequency_penalty=2, logit_bias={first: 200.0, second: 120.0})
        options = {
            "stop_tokens": frozenset([second] if ending == "stop token" else []),
            "stop": [tokenizer.decode([first] * 21)] if ending == "stop string" else [],
            "max_tokens": 27 if ending == "max_tokens" else 100,
        }
        results = []
        for budget in (0, 15):
            request = Request(id="test", prompts=[[first] * 40], sampling=sampling, draft_budget=budget, **options)
            async with engine.generate(request) as reply:
                events = [event async for event in reply]
            results.append((events, reply.report().completion_tokens))
    assert results[0] == results[1] and results[0][1] < 100 and reply.report().draft.accepted > 10
