"""`parkade bench`: measures a server's prefill, decode and concurrent speeds, alone or beside llama-bench's."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Column, Table

from api.client.connection import DEFAULT_URL, Client
from api.client.llama_bench import Workload
from api.client.measure import ORDINARY, decode_speed, prefill_speed
from api.commands import needle
from api.commands.bench_peers import Peers
from api.commands.measured import client_for
from api.config import values
from api.config.arguments import Flag, help_text, read_values
from api.config.sources import scan_server_arguments
from api.errors import CommandError

BENCH_FLAGS = (
    Flag("--url", "URL", values.url, "The server to measure, when no MODEL is given", DEFAULT_URL),
    Flag("--prompt-tokens", "N", values.count(), "The prompt length for measuring prefill", "512"),
    Flag("--max-tokens", "N", values.count(4), "The answer length for measuring decode", "128"),
    Flag("--clients", "N", values.count(1, 1024), "How many clients stream at once", "8"),
    Flag("--repeats", "N", values.count(), "How many times each measurement is run", "3"),
    Flag(
        "--llama-bench",
        "PATH",
        lambda text: (text,),
        "A `llama-bench` to time on the same file, or in quotes `[NAME=]PATH [ARGUMENTS]`. May be repeated",
        repeats=True,
    ),
    Flag("--json", "", values.switch, "Print JSON in place of the table"),
)


@dataclass(frozen=True)
class Options:
    """The parsed flags of `parkade bench`, apart from those that it passes on to `parkade serve`."""

    url: str | None = None
    prompt_tokens: int = 512
    max_tokens: int = 128
    clients: int = 8
    repeats: int = 3
    llama_bench: tuple[str, ...] = ()
    json: bool = False


@dataclass(frozen=True)
class Speed:
    """One benchmark's tokens per second, in each run and as a median, with its number of clients and tokens each."""

    tokens: int  # For each client.
    clients: int
    tokens_per_s: float  # The median of the runs.
    runs: Sequence[float]

    @classmethod
    def of(cls, runs: Sequence[float], tokens: int, clients: int = 1) -> Self:
        rounded = [round(each, 2) for each in runs]
        return cls(tokens, clients, statistics.median(rounded), rounded)


def usage() -> str:
    summary = (
        "Measure prefill, decode and several clients at once, over HTTP and timed at the client. Given a MODEL, "
        "and any of serve's flags, it starts a server of its own."
    )
    return f"{help_text('bench [MODEL] [flags]', summary, BENCH_FLAGS)}\n\n{needle.usage()}"


def run(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["needle"]:
        return needle.run(arguments[1:])
    command_line = scan_server_arguments(arguments, BENCH_FLAGS)
    options = Options(**read_values(command_line, BENCH_FLAGS))
    prompt, output, clients = options.prompt_tokens, options.max_tokens, options.clients
    shared = [Workload("prefill", True, prompt), Workload("decode", False, output)]  # llama-bench has one stream.
    peers = Peers(options.llama_bench, command_line, BENCH_FLAGS, shared) if options.llama_bench else None
    with client_for(command_line, BENCH_FLAGS, options.url) as client:
        model, runs = client.model()["id"], _measure(client, options, peers)
    sizes = {"prefill": (prompt, 1), "decode": (output, 1), "concurrent": (output, clients)}
    speeds = {name: Speed.of(runs[name], *size) for name, size in sizes.items()}
    theirs = {
        peer: {name: Speed.of(each, *sizes[name]) for name, each in its_runs.items()}
        for peer, its_runs in (peers.finish(options.repeats) if peers else {}).items()
    }
    if options.json:
        report = {"model": model, **speeds} | ({"peers": theirs} if peers else {})
        print(json.dumps(report, indent=2, default=asdict))
    else:
        _show(model, speeds, theirs)
    if peers and peers.failures:
        raise CommandError("; ".join(f"{name} failed: {reason}" for name, reason in peers.failures.items()))
    return 0


def _measure(client: Client, options: Options, peers: Peers | None) -> dict[str, list[float]]:
    """Return the server's tokens per second in each run, by measurement. Any peers take turns with it."""
    traffic = peers.match(client) if peers else ORDINARY
    runs: dict[str, list[float]] = {"prefill": [], "decode": [], "concurrent": []}
    prefill_speed(client, min(options.prompt_tokens, 32))  # Not counted: the first request also pages the weights in.
    for _ in range(options.repeats):
        runs["prefill"].append(prefill_speed(client, options.prompt_tokens, traffic))
        runs["decode"].append(decode_speed(client, options.max_tokens, 1, traffic))
        if peers:
            peers.take_turn()
        runs["concurrent"].append(decode_speed(client, options.max_tokens, options.clients, traffic))
    return runs


def _show(model: str, speeds: Mapping[str, Speed], peers: Mapping[str, Mapping[str, Speed]]) -> None:
    headers = ("clients", "tokens each", "median tok/s", "range", *(["ratio"] if peers else []))
    figures = (Column(header, justify="right", no_wrap=header == "range") for header in headers)
    table = Table(Column("", no_wrap=True), *figures, title=model, box=box.SIMPLE, pad_edge=False)
    for name, speed in speeds.items():
        table.add_row(name, *_cells(speed))
        for peer, its_speeds in peers.items():
            if other := its_speeds.get(name):
                table.add_row(f"  {peer}", *_cells(other), f"{speed.tokens_per_s / other.tokens_per_s:.2f}×")
    Console(markup=False, highlight=False).print(table)


def _cells(speed: Speed) -> list[str]:
    spread = f"{min(speed.runs):,.1f} to {max(speed.runs):,.1f}"
    return [str(speed.clients), f"{speed.tokens:,}", f"{speed.tokens_per_s:,.1f}", spread]
