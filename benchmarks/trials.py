"""Times all the engines on one model file.

Parkade is timed at an HTTP client, so its figures include sampling and streaming. Only single steps are timed by the
server's own clock. llama.cpp is timed in this process, both with and without flash attention.
"""

import re
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx
import psutil

from api.client.connection import Client
from api.client.launch import LocalServer, local_server
from api.client.llama_bench import LlamaBench
from api.client.measure import Traffic, decode_speed, prefill_speed
from api.errors import CommandError
from benchmarks.deep_context import DeepContext
from benchmarks.machine import Probe
from benchmarks.measures import FLOOR, LLAMA_CPP, PARKADE, Measure
from benchmarks.results import Comparison, Memory
from benchmarks.rounds import Trial, announced, excusing, run_rounds
from benchmarks.work import Work
from engine.files import ModelFile
from engine.units import GIB, KIB

LARGE_OUTPUT_TOKENS = 16
WARM_UP_PROMPT_TOKENS, WARM_UP_OUTPUT_TOKENS = 32, 4
CARD_WORKING_BYTES = 3 * GIB  # Needed beside the weights, for a CUDA context, the state of 8 streams, and scratch.
ATTENTION_PATHS = {"flash attention": True, "plain attention": False}


@dataclass(frozen=True)
class Setup:
    """The settings that all the cases of a run share."""

    threads: int
    rounds: int
    measures: Sequence[Measure]
    further_peers: Sequence[LlamaBench]
    probe: Probe
    card_free_bytes: int | None = None  # None if the engines run on the CPU.
    uses_library: bool = True  # Whether llama.cpp is timed through llama-cpp-python.
    attention_paths: Sequence[str] = tuple(ATTENTION_PATHS)  # Those on which that library is timed.
    reads_per_s: Callable[[float], float] | None = None  # Given a step's bytes, it measures decode's floor.

    @property
    def on_card(self) -> bool:
        return self.card_free_bytes is not None

    def arguments(self, path: Path) -> list[str]:
        """Return the arguments for Parkade's server."""
        device = ["--device=cuda", "--n-gpu-layers=all"] if self.on_card else ["--device=cpu"]
        return [str(path), *device, f"--threads={self.threads}"]


def side_by_side(title: str, path: Path, setup: Setup) -> Comparison:
    """Compare the engines on the CPU, with all of them loaded at once so that their runs can alternate."""
    comparison = _within_context(title, path, setup.measures)
    if not comparison.measures:
        return comparison
    with local_server(setup.arguments(path)) as server, Client(server.url) as client, ExitStack() as stack:
        trials = _parkade_trials(client, path, comparison.measures) + _floor_trials(comparison, setup)
        with excusing(comparison, LLAMA_CPP):
            trials += _llama_cpp_trials(stack, path, setup, comparison.measures)
        for peer in setup.further_peers:
            trials += llama_bench_trials(peer, path, setup.threads, comparison.measures)
        run_rounds(comparison, trials, setup.rounds, setup.probe)
    return comparison


def one_at_a_time(title: str, path: Path, setup: Setup, budget_bytes: int) -> Comparison:
    """Compare decode speeds on a model that is too large to be in memory twice.

    Parkade is held to `budget_bytes`, and each engine is unloaded before the next one loads.
    """
    measures = [replace(each, tokens=LARGE_OUTPUT_TOKENS) for each in setup.measures if each.name == "decode"]
    comparison = Comparison(title, Work.of(ModelFile(path)), measures)
    if not measures:
        comparison.notes.append("Only decode is measured on a model of this size.")
        return comparison
    if (available_bytes := psutil.virtual_memory().available) < budget_bytes:
        raise CommandError(f"it needs {budget_bytes / GIB} GiB of memory, but {available_bytes / GIB:.1f} are free")
    with local_server([*setup.arguments(path), f"--memory={budget_bytes}B"]) as server, Client(server.url) as client:
        run_rounds(comparison, _parkade_trials(client, path, measures), setup.rounds, setup.probe)
        comparison.memory = _memory_of(server)
    with excusing(comparison, LLAMA_CPP), ExitStack() as stack:
        run_rounds(comparison, _llama_cpp_trials(stack, path, setup, measures), setup.rounds)
    for peer in setup.further_peers:
        run_rounds(comparison, llama_bench_trials(peer, path, setup.threads, measures), setup.rounds)
    return comparison


def on_card(title: str, path: Path, setup: Setup) -> Comparison:
    """Compare the engines on the card. Each engine, and each of llama.cpp's attention paths, has it to itself."""
    assert setup.card_free_bytes is not None
    comparison = _within_context(title, path, setup.measures)
    needed_bytes = sum(each.nbytes for each in ModelFile(path).tensors.values()) + CARD_WORKING_BYTES
    if needed_bytes > setup.card_free_bytes:
        sizes = f"{needed_bytes / GIB:.1f} GiB on the card, and {setup.card_free_bytes / GIB:.1f} are free"
        return replace(comparison, measures=[], notes=[f"Left out: it needs {sizes}."])
    if not (measures := comparison.measures):
        return comparison
    before = setup.probe()  # The probe needs room on the card, so it runs only while no engine does.
    with local_server(setup.arguments(path)) as server, Client(server.url) as client:
        _run_rounds_warm(comparison, _parkade_trials(client, path, measures), setup.rounds)
    comparison.limits = [before, setup.probe()]
    for variant in setup.attention_paths if setup.uses_library else ():
        alone = replace(setup, attention_paths=[variant])
        with excusing(comparison, LLAMA_CPP), ExitStack() as stack:
            _run_rounds_warm(comparison, _llama_cpp_trials(stack, path, alone, measures), setup.rounds)
    for peer in setup.further_peers:
        run_rounds(comparison, llama_bench_trials(peer, path, setup.threads, measures), setup.rounds)
    return comparison


def llama_bench_trials(peer: LlamaBench, path: Path, threads: int, measures: Sequence[Measure]) -> list[Trial]:
    """Return trials of the measures that have a single stream and an empty context, in as few processes as possible.

    llama-bench cannot batch several sequences, and it would prefill a deep context again in every process.
    """
    by_repeats: dict[int, list[Measure]] = {}
    for measure in measures:
        if measure.streams == 1 and not measure.depth_tokens:
            by_repeats.setdefault(measure.repeats, []).append(measure)
    return [
        Trial(peer.name, able, partial(peer.speeds, path, threads, able, repeats))
        for repeats, able in by_repeats.items()
    ]


def step_speed(client: Client, rows: int, repeats: int, traffic: Traffic) -> float:
    """Return the tokens per second of a step that prefills `rows` tokens, by the server's clock around its kernels."""
    before = client.status()["work"]
    for _ in range(repeats):
        body = {"prompt": traffic.prompt(client, rows), "max_tokens": 1, "temperature": 0, "cache_prompt": False}
        client.post("/v1/completions", body)
    after = client.status()["work"]
    if (steps := after["steps"] - before["steps"]) != repeats:
        raise CommandError(f"{repeats} prompts of {rows} tokens took {steps} steps, and not one each")
    return float(rows * repeats / (after["device_s"] - before["device_s"]))


def _run_rounds_warm(comparison: Comparison, trials: Sequence[Trial], rounds: int) -> None:
    """Run the rounds after an uncounted one, since both engines capture a graph when they first meet a shape."""
    with announced("an uncounted round"):
        for trial in trials:
            trial.run()
    run_rounds(comparison, trials, rounds)


def _within_context(title: str, path: Path, measures: Sequence[Measure]) -> Comparison:
    """Return an empty comparison of those measures that the model's context holds."""
    file = ModelFile(path)
    comparison = Comparison(title, Work.of(file), [])
    context_tokens = file.integer(f"{file.text('general.architecture')}.context_length")
    for measure in measures:
        if measure.depth_tokens + measure.tokens < context_tokens:
            comparison.measures.append(measure)
        else:
            comparison.notes.append(f"Left out: {measure.label}. The model's context is {context_tokens:,} tokens.")
    return comparison


def _floor_trials(comparison: Comparison, setup: Setup) -> list[Trial]:
    """Return a trial for each decode of one stream, which only reads as many bytes as that decode's mean step."""
    if not setup.reads_per_s:
        return []
    decodes = [measure for measure in comparison.measures if not measure.is_prefill and measure.streams == 1]
    sizes = [comparison.work.step_bytes(depth_tokens=each.depth_tokens + each.tokens / 2) for each in decodes]
    return [
        _trial(FLOOR, "", measure, partial(setup.reads_per_s, step_bytes))
        for measure, step_bytes in zip(decodes, sizes, strict=True)
    ]


def _parkade_trials(client: Client, path: Path, measures: Sequence[Measure]) -> list[Trial]:
    traffic = Traffic.fair_for(ModelFile(path))
    with announced(f"warming up: {PARKADE}"):
        prefill_speed(client, WARM_UP_PROMPT_TOKENS)
        decode_speed(client, WARM_UP_OUTPUT_TOKENS)
    deep = {}
    for depth_tokens in {measure.depth_tokens for measure in measures} - {0}:
        with announced(f"filling {depth_tokens:,} tokens: {PARKADE}"):
            deep[depth_tokens] = DeepContext(client, depth_tokens, traffic)

    def speed(measure: Measure) -> float:
        if context := deep.get(measure.depth_tokens):
            return (context.prefill_speed if measure.is_prefill else context.decode_speed)(measure.tokens)
        if measure.is_one_step:
            return step_speed(client, measure.tokens, measure.repeats, traffic)
        if measure.is_prefill:
            return prefill_speed(client, measure.tokens, traffic)
        return decode_speed(client, measure.tokens, measure.streams, traffic)

    return [_trial(PARKADE, "", measure, partial(speed, measure)) for measure in measures]


def _llama_cpp_trials(stack: ExitStack, path: Path, setup: Setup, measures: Sequence[Measure]) -> list[Trial]:
    """Load and warm up llama.cpp, and return its trials.

    Each context is only as large as its measures need, since a larger one could slow llama.cpp down.
    """
    from benchmarks.peer import Peer, loaded  # Saved results can be shown without llama.cpp.

    model, trials = stack.enter_context(loaded(path, on_card=setup.on_card)), []
    for variant in setup.attention_paths:
        contexts = {}
        new_peer = partial(Peer, model, setup.threads, flash_attention=ATTENTION_PATHS[variant], on_card=setup.on_card)
        for streams, depth_tokens in sorted({(measure.streams, measure.depth_tokens) for measure in measures}):
            peer = new_peer(sequences=streams, depth_tokens=depth_tokens)
            contexts[streams, depth_tokens] = stack.enter_context(peer)
            activity = f"filling {depth_tokens:,} tokens" if depth_tokens else "warming up"
            with announced(f"{activity}: {LLAMA_CPP}, {variant}"):
                peer.fill()
                peer.prefill_speed(WARM_UP_PROMPT_TOKENS)
                peer.decode_speed(WARM_UP_OUTPUT_TOKENS, streams)
        for measure in measures:
            peer = contexts[measure.streams, measure.depth_tokens]
            speed = peer.prefill_speed if measure.is_prefill else partial(peer.decode_speed, sequences=measure.streams)
            trials.append(_trial(LLAMA_CPP, variant, measure, partial(_mean_speed, speed, measure)))
    return trials


def _mean_speed(speed: Callable[[int], float], measure: Measure) -> float:
    return statistics.harmonic_mean([speed(measure.tokens) for _ in range(measure.repeats)])


def _trial(engine: str, variant: str, measure: Measure, speed: Callable[[], float]) -> Trial:
    return Trial(engine, [measure], lambda: [speed()], variant)


def _memory_of(server: LocalServer) -> Memory:
    [ledger] = httpx.get(f"{server.url}/status", trust_env=False).json()["memory"]
    [peak_kib] = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())
    return Memory(ledger["budget_bytes"], ledger["peak_bytes"], int(peak_kib) * KIB)
