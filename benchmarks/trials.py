"""Timing both engines on one file.

Parkade is timed at a client, over HTTP, sampling and all. llama.cpp is timed in process, on both its attention paths.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from api.client.connection import Client
from api.client.launch import local_server
from api.client.measure import decode_speed, prefill_speed
from benchmarks.peer import Peer, loaded
from engine.units import KIB

PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 512, 64, 8
LARGE_OUTPUT_TOKENS = 16
PREFILL, DECODE, BATCHED = f"prefill {PROMPT_TOKENS}", "decode", f"{STREAMS} streams, total"
PARKADE, PEERS = "Parkade", {"llama.cpp, flash attention": True, "llama.cpp, plain attention": False}

Trials = dict[tuple[str, str], Callable[[], float]]
Runs = dict[tuple[str, str], list[float]]  # Tokens a second, by measure and contender.


@dataclass(frozen=True)
class Memory:
    budget_bytes: int
    ledger_peak_bytes: int
    resident_peak_bytes: int


def side_by_side(path: Path, threads: int, rounds: int) -> Runs:
    """The engines take turns, so that noise falls on both."""
    with ExitStack() as stack:
        server = stack.enter_context(local_server([str(path), "--device=cpu", f"--threads={threads}"]))
        client, model = stack.enter_context(Client(server.url)), stack.enter_context(loaded(path))
        trials: Trials = {
            (PREFILL, PARKADE): partial(prefill_speed, client, PROMPT_TOKENS),
            (DECODE, PARKADE): partial(decode_speed, client, OUTPUT_TOKENS),
            (BATCHED, PARKADE): partial(decode_speed, client, OUTPUT_TOKENS, STREAMS),
        }
        for name, flash in PEERS.items():
            alone, batched = (
                stack.enter_context(Peer(model, threads, flash_attention=flash, sequences=sequences))
                for sequences in (1, STREAMS)
            )
            trials[PREFILL, name] = partial(alone.prefill_speed, PROMPT_TOKENS)
            trials[DECODE, name] = partial(alone.decode_speed, OUTPUT_TOKENS)
            trials[BATCHED, name] = partial(batched.decode_speed, OUTPUT_TOKENS, STREAMS)
        return _in_turns(trials, rounds)


def one_at_a_time(path: Path, threads: int, rounds: int, budget_bytes: int) -> tuple[Runs, Memory]:
    """Decode alone, with Parkade held to a budget, and gone before llama.cpp loads."""
    arguments = [str(path), "--device=cpu", f"--threads={threads}", f"--memory={budget_bytes}B"]
    with local_server(arguments) as server, Client(server.url) as client:
        runs = _in_turns({(DECODE, PARKADE): partial(decode_speed, client, LARGE_OUTPUT_TOKENS)}, rounds)
        [ledger] = httpx.get(f"{server.url}/status", trust_env=False).json()["memory"]
        memory = Memory(ledger["budget_bytes"], ledger["peak_bytes"], _resident_peak_bytes(server.process.pid))
    with loaded(path) as model, ExitStack() as stack:
        peers = {name: stack.enter_context(Peer(model, threads, flash_attention=on)) for name, on in PEERS.items()}
        trials = {(DECODE, name): partial(peer.decode_speed, LARGE_OUTPUT_TOKENS) for name, peer in peers.items()}
        return runs | _in_turns(trials, rounds), memory


def _in_turns(trials: Mapping[tuple[str, str], Callable[[], float]], rounds: int) -> Runs:
    runs = defaultdict(list)
    for _ in range(1 + rounds):
        for key in sorted(trials):
            runs[key].append(trials[key]())
    return {key: speeds[1:] for key, speeds in runs.items()}  # The first round only warms up.


def _resident_peak_bytes(pid: int) -> int:
    [peak_kib] = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak_kib) * KIB
