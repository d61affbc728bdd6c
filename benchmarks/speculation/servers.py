"""Starts, asks and stops the servers of the speculation benchmark."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from api.client.connection import Client, ServerError
from api.client.llama_bench import PeerFailed
from benchmarks.measures import PARKADE
from benchmarks.speculation import prompts
from benchmarks.speculation.records import Answer, Speculation

WARM_UP_TOKENS = 32
SPARE_SEED = 1000
QUIET_S, MAX_QUIET_CHECKS = 0.025, 80

Starter = Callable[[], AbstractContextManager[Client]]


@dataclass(frozen=True)
class Entrant:
    """One setting of one engine, which has a server to itself."""

    engine: str
    setting: str
    only_temperature: float | None = None  # Set if it could otherwise replay its answer at another temperature.


class Servers(ExitStack):
    """The running servers. One of llama.cpp's that fails is stopped and noted in the result, and the rest go on."""

    def __init__(self, result: Speculation, max_tokens: int) -> None:
        super().__init__()
        self._result, self._max_tokens = result, max_tokens
        self._clients: dict[Entrant, Client] = {}
        self._stacks: dict[Entrant, ExitStack] = {}

    @property
    def running(self) -> list[Entrant]:
        return list(self._clients)

    def start(self, starters: dict[Entrant, Starter]) -> None:
        """Start and warm up each server. One of Parkade's must be first."""
        for entrant, starter in starters.items():
            print(f"  starting {entrant.engine}: {entrant.setting}", file=sys.stderr)
            stack = self._stacks[entrant] = self.enter_context(ExitStack())
            with self._excusing(entrant):
                client = self._clients[entrant] = stack.enter_context(starter())
                _complete(client, self.tokens_of(prompts.WARM_UP), min(WARM_UP_TOKENS, self._max_tokens), 0, 0)

    def keep(self, entrants: set[Entrant]) -> None:
        """Stop all the other servers."""
        for entrant in set(self._clients) - entrants:
            del self._clients[entrant]
            self._stacks[entrant].close()

    def tokens_of(self, chat: prompts.Chat) -> list[int]:
        """Return a chat's prompt by Parkade's template and tokenizer, so that every server is given the same tokens."""
        client = next(iter(self._clients.values()))
        return client.tokenize(json.loads(client.post("/apply-template", {"messages": chat}))["prompt"])

    def ask(self, entrant: Entrant, tokens: list[int], kind: str, index: int, temperature: float) -> list[Answer]:
        """Print and return the server's answer, or return none if it has failed."""
        with self._excusing(entrant):
            complete = partial(_complete, self._clients[entrant], tokens, self._max_tokens, temperature)
            _wait_until_quiet()
            try:
                reply = complete(seed=index + 1)
            except ServerError:
                if entrant.engine == PARKADE or not temperature:
                    raise
                reply = complete(seed=SPARE_SEED)  # llama-server refuses an answer of its own that is not valid UTF-8.
            timings = reply["timings"]
            decoded, decode_s = timings["predicted_n"] - 1, timings["predicted_ms"] / 1000
            proposed, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
            figures = f"{decoded} tokens in {decode_s:.2f} s, {accepted} of {proposed} accepted"
            who = f"{entrant.engine}, {entrant.setting}"
            print(f"  {kind} {index + 1} at {temperature:g}: {figures}: {who}", file=sys.stderr)
            asked = (entrant.engine, entrant.setting, kind, index, temperature)
            return [Answer(*asked, decoded, decode_s, proposed, accepted, reply["content"])]
        return []

    @contextmanager
    def _excusing(self, entrant: Entrant) -> Iterator[None]:
        try:
            yield
        except (PeerFailed, ServerError) as failure:
            if entrant.engine == PARKADE:
                raise
            self._result.notes.append(note := f"{entrant.engine} failed with `{entrant.setting}`: {failure}")
            print(f"  {note}", file=sys.stderr)
            self.keep(set(self._clients) - {entrant})


def _wait_until_quiet() -> None:
    """Wait until the servers use under half a core. Some builds of OpenMP spin for a while after their last work."""
    servers = psutil.Process().children()
    for _ in range(MAX_QUIET_CHECKS):
        before_s = _cpu_s(servers)
        time.sleep(QUIET_S)
        if _cpu_s(servers) - before_s < QUIET_S / 2:
            return
    print("  warning: an idle server is using the processor, and will slow the others", file=sys.stderr)


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def _complete(client: Client, tokens: list[int], max_tokens: int, temperature: float, seed: int) -> Any:
    """Return a reply from `/completion`, which both engines have. Their defaults for sampling are all turned off."""
    sampling = {"temperature": temperature, "seed": seed, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    return json.loads(client.post("/completion", {"prompt": tokens, "n_predict": max_tokens, **sampling}))
