"""`make bench`: Parkade beside llama.cpp, on the same files and threads, taking turns so that noise falls on both.

Parkade is timed at a client, over HTTP, sampling and all. llama.cpp is timed in process, and is given whichever of
its two attention paths is faster for each measure.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from api.client.connection import Client
from api.client.launch import local_server
from api.client.measure import decode_speed, prefill_speed
from benchmarks import peer
from engine.backends.cpu.device import usable_cores
from engine.files import locate

PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 512, 64, 8
PREFILL, DECODE, BATCHED = f"prefill {PROMPT_TOKENS}", "decode", f"{STREAMS} streams, total"
PARKADE, PEERS = "Parkade", {"llama.cpp, flash attention": True, "llama.cpp, plain attention": False}

Runs = Mapping[tuple[str, str], Sequence[float]]  # Tokens a second, by measure and contender.


def measure(path: Path, threads: int, rounds: int) -> Runs:
    with ExitStack() as stack:
        server = stack.enter_context(local_server([str(path), "--device=cpu", f"--threads={threads}"]))
        client = stack.enter_context(Client(server.url))
        trials: dict[tuple[str, str], Callable[[], float]] = {
            (PREFILL, PARKADE): partial(prefill_speed, client, PROMPT_TOKENS),
            (DECODE, PARKADE): partial(decode_speed, client, OUTPUT_TOKENS),
            (BATCHED, PARKADE): partial(decode_speed, client, OUTPUT_TOKENS, STREAMS),
        }
        for name, flash in PEERS.items():
            alone, batched = (
                stack.enter_context(peer.Peer(path, threads, flash_attention=flash, sequences=sequences))
                for sequences in (1, STREAMS)
            )
            trials[PREFILL, name] = partial(alone.prefill_speed, PROMPT_TOKENS)
            trials[DECODE, name] = partial(alone.decode_speed, OUTPUT_TOKENS)
            trials[BATCHED, name] = partial(batched.decode_speed, OUTPUT_TOKENS, STREAMS)

        runs = defaultdict(list)
        for _ in range(1 + rounds):
            for key in sorted(trials):
                runs[key].append(trials[key]())
        return {key: speeds[1:] for key, speeds in runs.items()}  # The first round only warms up.


def table(title: str, runs: Runs) -> Table:
    def summary(speeds: Sequence[float]) -> str:
        return f"{statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"

    result = Table("tok/s: median (range)", PARKADE, "llama.cpp", "ratio", title=title, box=box.MARKDOWN)
    medians = {}
    for name in (PREFILL, DECODE, BATCHED):
        ours, theirs = runs[name, PARKADE], max((runs[name, each] for each in PEERS), key=statistics.median)
        medians[name] = statistics.median(ours), statistics.median(theirs)
        result.add_row(name, summary(ours), summary(theirs), f"{medians[name][0] / medians[name][1]:.2f}×")
    step_costs = (STREAMS * one / many for one, many in zip(medians[DECODE], medians[BATCHED], strict=True))
    result.add_row(f"time of {STREAMS}-row step / 1-row step", *(f"{cost:.2f}" for cost in step_costs), "")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, SmolLM2-360M Q8_0 and SmolLM2-1.7B Q4_K_M")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    paths = [locate(name) for name in options.models] or [
        locate("hf:HuggingFaceTB/SmolLM2-360M-Instruct"),
        peer.q4_k_m("hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    ]
    console = Console(width=120, markup=False, highlight=False)
    console.print(f"{options.threads} threads, {options.rounds} rounds, beside {peer.description()}")
    for path in paths:
        console.print(table(path.name, measure(path, options.threads, options.rounds)))


if __name__ == "__main__":
    main()
