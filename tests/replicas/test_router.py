"""`make replicas`: two real replicas of unequal size, behind the real router as `deploy/router.sh` starts it."""

import itertools
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.server import Server, eventually, serve

SCRIPT = Path(__file__).parents[2] / "deploy" / "router.sh"
SENTENCE = "Cars wait on the ramp while the attendant counts the free spaces on each level. "
SERIALS = itertools.count()  # To make each text new to the router.
BRIEFLY = {"model": "any", "max_tokens": 4, "temperature": 0}


@dataclass
class Fleet:
    small: Server
    large: Server
    router: subprocess.Popen
    http: httpx.Client

    def chat(self, *texts):
        """The turns of a conversation, the user's first."""
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        return self.http.post("/v1/chat/completions", json=BRIEFLY | {"messages": messages})

    def opening_on(self, replica):
        """The first message of a new conversation that has landed on this replica."""
        return eventually(lambda: self._try_opening_on(replica), timeout_s=120)

    def _try_opening_on(self, replica):
        """Between idle replicas the router always picks the same one, so that one may have to be kept busy."""
        long_answer = {"prompt": str(next(SERIALS)), "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with ExitStack() as streams:
            for _ in range(2):
                text = f"{next(SERIALS)}: {SENTENCE * 12}"
                if self.chat(text).json()["model"] == replica:
                    return text
                streams.enter_context(self.http.stream("POST", "/v1/completions", json=BRIEFLY | long_answer))
        return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_healthy(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success


@pytest.fixture
def fleet(smollm_135m):
    port = free_port()
    with (
        serve(smollm_135m, "--threads", 1, "--alias", "small", "--memory", "170MiB") as small,
        serve(smollm_135m, "--threads", 1, "--alias", "large", "--memory", "220MiB") as large,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        flags = ["--port", str(port), "--prometheus-port", str(free_port()), "--log-level", "error"]
        with subprocess.Popen([SCRIPT, small.url, large.url, *flags], stdout=subprocess.DEVNULL) as router:
            try:
                eventually(lambda: is_healthy(http))
                yield Fleet(small, large, router, http)
            finally:
                router.kill()


def test_the_router_stays_on_loopback_and_reads_each_load(fleet):
    sockets = psutil.Process(fleet.router.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 2
    with fleet.small.http.stream("POST", "/v1/completions", json={"prompt": "a", "ignore_eos": True, "stream": True}):
        response = fleet.http.get("/get_loads", headers={"origin": "https://stranger.test"})
    loads = {each["worker"]: each["load"] for each in response.json()["workers"]}
    assert loads == {fleet.small.url: 1, fleet.large.url: 0}
    assert "access-control-allow-origin" not in response.headers


def test_conversations_stay_with_their_cache(fleet):
    conversations = {replica: [fleet.opening_on(replica)] for replica in ("small", "large")}
    for question in ("Why?", "Who counts?", "What next?"):
        for replica, turns in conversations.items():
            turns += ["I see.", question]
            reply = fleet.chat(*turns).json()
            cached, prompt = reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["prompt_tokens"]
            print(f"{reply['model']}: {cached} of {prompt} tokens cached")
            assert reply["model"] == replica and cached > prompt / 2


def test_what_the_small_one_refuses_the_large_one_serves_and_neither_is_shut_out(fleet):
    grows = fleet.opening_on("small") + SENTENCE * 24
    assert fleet.chat(grows, "I see.", "Why?").json()["model"] == "small"

    assert fleet.chat(grows, "I see.", SENTENCE * 60).json()["model"] == "large"
    assert len(fleet.small.trace("refuse", cause="never_fits")) == 1
    assert fleet.opening_on("small")

    too_large_for_both = fleet.chat(SENTENCE * 400)
    assert too_large_for_both.json()["error"]["code"] == "insufficient_memory"
    assert fleet.chat("hello").is_success


@pytest.mark.parametrize(("killed", "left"), [("small", "large"), ("large", "small")])
def test_after_one_is_killed_every_new_request_succeeds(fleet, killed, left):
    orphan = fleet.opening_on(killed)
    getattr(fleet, killed).process.kill()
    replies = [fleet.chat(orphan, "I see.", "Why?"), *(fleet.chat(f"{number}: hello") for number in range(39))]
    assert [reply.json().get("model") for reply in replies] == [left] * 40
