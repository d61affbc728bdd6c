"""Streams that have nothing to say for a long time, and streams that are cut short."""

import json
from contextlib import ExitStack, aclosing
from dataclasses import replace
from itertools import islice
from unittest.mock import Mock

import anthropic
import anyio
import pytest

from api.server.exchange import Exchange
from engine import CallArguments, CallStart
from testkit.models.llama import write_llama
from testkit.server import serve
from tests.api.dialects.prompts import call_of
from tests.api.dialects.routes import ROUTES, Chat, Messages, Responses, named_events

pytestmark = pytest.mark.slow


LONG_PROMPT = "x" * 250_000  # Its prefill outlasts any test.


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = write_llama(tmp_path_factory.mktemp("models") / "endless.gguf", context=2**18)
    return model, "--threads", 1, "--heartbeat-interval", 0.02, "--drain-timeout", 0


@pytest.fixture(scope="module")
def slow(flags):
    with serve(*flags) as server:
        yield server


def first_events(route, count):
    with route.server.http.stream("POST", route.path, json=route.body(LONG_PROMPT, stream=True)) as response:
        data = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        return [json.loads(each) for each in islice(data, count)]


def test_real_events_fill_a_long_prefill(slow):
    slow.settle()
    admitted_before = len(slow.trace("admit"))
    with slow.openai.responses.stream(model="any", input=LONG_PROMPT) as stream:
        events = list(islice(stream, 6))
        assert slow.status()["requests"]["PREFILL"] == 1
    assert [event.type for event in events] == ["response.created"] + ["response.in_progress"] * 5
    assert [event.sequence_number for event in events] == list(range(6))
    slow.settle()
    assert len(slow.trace("admit")) == admitted_before + 1


def test_messages_ping(slow):
    start, *pings = first_events(Messages(slow), 4)
    assert Messages.validate(start)["message"]["usage"]["output_tokens"] == 0
    assert Messages.prompt_tokens(start["message"]) > len(LONG_PROMPT)
    assert pings == [{"type": "ping"}] * 3


def test_chat_sends_empty_deltas(slow):
    _, *chunks = first_events(Chat(slow), 4)
    assert [Chat.validate(chunk)["choices"][0]["delta"] for chunk in chunks] == [{}] * 3


def test_heartbeats_go_on_while_a_custom_call_is_held_back(served):
    writer = call_of(served, Responses, {"input": "hi", "tools": [{"type": "custom", "name": "patch"}]}).writer
    writer.event(CallStart(0, "patch"))
    exchange = Exchange(None, replace(served, settings=replace(served.settings, heartbeat_interval=0.02)), None)

    async def more_arguments():
        await anyio.lowlevel.checkpoint()
        return CallArguments(0, "x")

    async def second_frame():
        reply = Mock(receive=more_arguments, receive_ready=lambda max_events: [])
        async with aclosing(exchange._frames(writer, reply)) as frames:
            await anext(frames)
            with anyio.fail_after(10):
                return await anext(frames)

    assert anyio.run(second_frame).startswith(b"event: response.in_progress")


def test_a_stream_that_is_cut_short_ends_with_its_dialects_error(flags):
    with serve(*flags) as server, ExitStack() as stack:
        streams = [
            server.http.stream("POST", route.path, json=route(server).body(stream=True, ignore_eos=True))
            for route in ROUTES
        ]
        responses = [stack.enter_context(stream) for stream in streams]
        server.process.terminate()
        chat, response, message = (each.read().decode() for each in responses)

    assert json.loads(chat.split("\n\n")[-2].removeprefix("data: "))["error"]["code"] == "server_shutting_down"
    failed = Responses.events(response)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    error = anthropic.types.ErrorResponse.model_validate(named_events(message)[-1]).error
    assert (error.type, error.code) == ("overloaded_error", "server_shutting_down")
