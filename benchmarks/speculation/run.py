"""Sends each prompt to a server for each setting in turn, so that the machine's drift affects all of them alike.

llama.cpp's settings compete as the run goes. For each kind and temperature, all of them get the first prompt, and the
slower half is dropped after each prompt until one is left.
"""

import argparse
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from api.client.connection import Client
from api.client.launch import local_server
from api.client.llama_bench import PeerFailed
from benchmarks.measures import LLAMA_CPP, PARKADE
from benchmarks.speculation import llama_server, prompts
from benchmarks.speculation.llama_server import LlamaServer
from benchmarks.speculation.records import DRAFT, LOOKUP, MIX, PLAIN, Answer, Speculation
from benchmarks.speculation.servers import Entrant, Servers, Starter
from benchmarks.trials import Setup
from engine.files import locate

MAX_PROMPT_TOKENS = 512


def run(result: Speculation, target: Path, setup: Setup, options: argparse.Namespace) -> Iterator[None]:
    """Add the answers of every setting to `result`, and yield whenever all have answered one more prompt."""
    draft = locate(options.draft)
    chats = {kind: each[: options.prompts] for kind, each in prompts.chats().items() if kind in options.kinds}
    starters: dict[Entrant, Starter] = {
        Entrant(PARKADE, setting): partial(_parkade, [*setup.arguments(target), *flags])
        for setting, flags in _parkade_flags(draft).items()
        if setting in options.settings
    }
    starters_of_peer = _peer_starters(result, target, draft, setup, options) if options.llama_server else {}
    with Servers(result, options.max_tokens) as servers:
        servers.start(starters | starters_of_peer)
        for index in range(max(map(len, chats.values()))):
            for kind in (kind for kind in chats if index < len(chats[kind])):
                tokens, answers = servers.tokens_of(chats[kind][index]), list[Answer]()
                # Temperatures follow each other, so that a server prefills each prompt only once.
                for temperature in options.temperatures:
                    entrants = _still_in(result, servers.running, kind, temperature, index)
                    for entrant in random.sample(entrants, len(entrants)):
                        answers += servers.ask(entrant, tokens, kind, index, temperature)
                result.answers.extend(answers)
                yield
            cells = [(kind, temperature) for kind in chats for temperature in options.temperatures]
            servers.keep({each for cell in cells for each in _still_in(result, servers.running, *cell, index + 1)})
    result.notes.extend(_idle_drafts(result))
    yield


def _parkade_flags(draft: Path) -> dict[str, list[str]]:
    return {PLAIN: ["--no-draft"], LOOKUP: [], DRAFT: [f"--draft={draft}", "--no-lookup"], MIX: [f"--draft={draft}"]}


@contextmanager
def _parkade(arguments: Sequence[str]) -> Iterator[Client]:
    with local_server(arguments) as server, Client(server.url) as client:
        yield client


def _peer_starters(
    result: Speculation, target: Path, draft: Path, setup: Setup, options: argparse.Namespace
) -> dict[Entrant, Starter]:
    """Return a starter for each of llama-server's settings, on its faster attention path."""
    context_tokens = MAX_PROMPT_TOKENS + options.max_tokens + 64  # The rest is for its drafts.
    peer = LlamaServer(options.llama_server, target, draft, setup.threads, context_tokens, setup.on_card)
    try:
        attention = peer.faster_attention()
    except PeerFailed as failure:
        result.notes.append(f"{LLAMA_CPP} failed: {failure}")
        return {}
    sampling = ", and --spec-draft-sampling probabilistic" if peer.samples_drafts else ""
    result.notes.append(f"llama-server is {peer.version}, with --flash-attn {attention}{sampling}.")
    starters: dict[Entrant, Starter] = {}
    for setting in options.llama_setting or llama_server.SETTINGS:
        entrant = Entrant(LLAMA_CPP, setting)
        for temperature in options.temperatures if llama_server.remembers_answers(setting) else [None]:
            starters[replace(entrant, only_temperature=temperature)] = partial(peer.serving, setting, attention)
    return starters


def _still_in(
    result: Speculation, running: Sequence[Entrant], kind: str, temperature: float, index: int
) -> list[Entrant]:
    """Return the entrants that get the prompt with this index: Parkade's, and llama.cpp's best so far."""
    able = [each for each in running if each.only_temperature in (None, temperature)]
    if not index:
        return able
    ranking, totals = result.peer_ranking(kind, temperature), result.totals(LLAMA_CPP, kind, temperature)
    last = [setting for setting in ranking if totals[setting].answers == index]
    best = last[: math.ceil(len(last) / 2)]
    return [each for each in able if each.engine == PARKADE or each.setting in best]


def _idle_drafts(result: Speculation) -> list[str]:
    """Describe each setting that should have drafted, but never did."""
    drafted = {(each.engine, each.setting) for each in result.answers if each.proposed}
    idle = {(each.engine, each.setting) for each in result.answers} - drafted - {(PARKADE, PLAIN)}
    return [f"{engine} never drafted with `{setting}`." for engine, setting in sorted(idle)]
