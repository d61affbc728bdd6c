"""Measures how much slower a plain request has become since another checkout of Parkade.

Faster kernels could hide a slower host. So each request also goes to a model so narrow that its kernels take almost no
time, and what is added there is given as a share of the request's time on the real model.
"""

import os
import random
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from api.client.connection import Client
from api.client.launch import local_server
from api.errors import CommandError
from benchmarks.overhead import Figure

THIS, THIS_FOLDER = "this checkout", Path(__file__).parents[1]
MAX_ADDED_PERCENT = 2
REQUESTS_PER_ROUND, PROMPT_WORDS, OUTPUT_TOKENS = 8, 40, 64
WORDS = "cars wait on the ramp while an attendant counts free spaces".split()  # noqa: SIM905


def parse(values: Sequence[str]) -> dict[str, Path]:
    """Return the folders of the `--checkout` values, by name. Raise CommandError if one has no built kernels."""
    folders = {Path(value).resolve().name: Path(value).resolve() for value in values}
    if len(folders) < len(values):
        raise CommandError("--checkout: two folders have the same name")
    for folder in folders.values():
        if not any(folder.glob("engine/backends/cpu/_kernels*.so")):
            raise CommandError(f"--checkout: {folder} is not a checkout of Parkade in which `make install` has run")
    return folders


def figures(model: Path, narrow: Path, checkouts: Mapping[str, Path], threads: int, rounds: int) -> Iterator[Figure]:
    """Yield what each later checkout, and this one, adds to a request's time in the first of `checkouts`."""
    folders, requests = {**checkouts, THIS: THIS_FOLDER}, rounds * REQUESTS_PER_ROUND
    whole, host = (_request_times_s(path, folders, threads, requests) for path in (model, narrow))
    first, *later = folders
    for name in later:
        added = [100 * (new / old - 1) for old, new in zip(whole[first], whole[name], strict=True)]
        yield Figure(f"{name}, over {first}: the whole request", "% added", added, MAX_ADDED_PERCENT)
        request_s = statistics.median(whole[name])
        added = [100 * (new - old) / request_s for old, new in zip(host[first], host[name], strict=True)]
        yield Figure(f"{name}, over {first}: outside the kernels", "% added", added, MAX_ADDED_PERCENT)


def _request_times_s(model: Path, folders: Mapping[str, Path], threads: int, requests: int) -> dict[str, list[float]]:
    """Send the same requests to a server from each folder in turn, and return the time of each."""
    times: dict[str, list[float]] = {name: [] for name in folders}
    with ExitStack() as stack:
        clients = {}
        for name, folder in folders.items():
            arguments = [str(model), "--device=cpu", f"--threads={threads}", "--no-draft"]
            server = local_server(arguments, os.environ | {"PYTHONPATH": str(folder)}, sets_log_level=False)
            clients[name] = stack.enter_context(Client(stack.enter_context(server).url))
        for number in range(1 + requests):
            text = " ".join(random.choices(WORDS, k=PROMPT_WORDS))
            for name in random.sample(list(clients), len(clients)):
                times[name].append(_chat_s(clients[name], text))
            progress = ", ".join(f"{name} {1000 * each[-1]:.1f} ms" for name, each in times.items())
            print(f"  {model.name}, {f'request {number}' if number else 'warming up'}: {progress}", file=sys.stderr)
    return {name: each[1:] for name, each in times.items()}


def _chat_s(client: Client, text: str) -> float:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    began_s = time.perf_counter()
    with client.stream("/v1/chat/completions", body | {"temperature": 0}) as chunks:
        list(chunks)
    return time.perf_counter() - began_s
