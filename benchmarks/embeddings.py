"""Compares the speeds of embedding and reranking with llama.cpp's, on the same GGUF files. The two take turns.

Parkade is timed from outside, over HTTP and with its log, and so is any --llama-server. Without one, llama.cpp is
called as a library, from text to vectors, and so pays for no HTTP.
"""

import argparse
import ctypes
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import llama_cpp as llama
import psutil

from api.client.launch import local_server
from benchmarks import peer
from engine.backends.cpu.cores import usable_cores
from engine.files import locate

MODELS = {"embed": "hf:sentence-transformers/all-MiniLM-L6-v2", "rerank": "hf:cross-encoder/ms-marco-MiniLM-L6-v2"}
# Each case's requests, inputs in a request, and words in an input. A word is one token.
CASES = {"queries": (128, 1, 12), "sentences": (2, 64, 24), "passages": (1, 24, 200)}
WORDS = "the river city people water market small history between morning and of was across winter bridge stone"
QUERY = "how many people live in the city"
MAX_SEQUENCES = 64

Requests = Sequence[Sequence[str]]
Runner = tuple[Callable[[Sequence[str]], object], Callable[[], float]]  # What sends a request, and its clock.


class PooledPeer:
    """A llama.cpp context that pools, and that packs as many whole inputs as fit into each batch."""

    def __init__(self, model: peer.Model, threads: int) -> None:
        options = llama.llama_context_default_params()
        options.embeddings = options.kv_unified = True
        options.n_ctx = options.n_batch = options.n_ubatch = peer.BATCH_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max = MAX_SEQUENCES
        self._context = llama.llama_init_from_model(model, options)
        self._vocabulary = llama.llama_model_get_vocab(model)
        self._batch = llama.llama_batch_init(peer.BATCH_TOKENS, 0, 1)
        self._is_ranking = llama.llama_pooling_type(self._context) == llama.LLAMA_POOLING_TYPE_RANK
        self._width = 1 if self._is_ranking else llama.llama_model_n_embd(model)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)

    def tokens(self, text: str) -> list[int]:
        data, tokens = text.encode(), (ctypes.c_int32 * peer.BATCH_TOKENS)()
        return tokens[: llama.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), True, True)]

    def vectors(self, texts: Sequence[str], per_batch: int = MAX_SEQUENCES) -> list[list[float]]:
        """Return each text's embedding, which is not normalised, or its score for QUERY."""
        results, pending = [], list[list[int]]()
        for text in texts:
            tokens = self.tokens(f"{QUERY} [SEP] {text}" if self._is_ranking else text)
            if len(pending) == per_batch or sum(map(len, pending)) + len(tokens) > peer.BATCH_TOKENS:
                results += self._run(pending)
                pending = []
            pending.append(tokens)
        return results + self._run(pending)

    def _run(self, inputs: Sequence[Sequence[int]]) -> list[list[float]]:
        batch, row = self._batch, 0
        ids, positions, counts, sequences, outputs = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        for sequence, tokens in enumerate(inputs):
            for position, token in enumerate(tokens):
                ids[row], positions[row], counts[row], sequences[row][0], outputs[row] = token, position, 1, sequence, 1
                row += 1
        batch.n_tokens = row
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not run a batch")
        return [llama.llama_get_embeddings_seq(self._context, each)[: self._width] for each in range(len(inputs))]


def requests_of(case: str) -> Requests:
    requests, inputs, words = CASES[case]
    choices = partial(random.Random(0).choices, WORDS.split())
    return [[" ".join(choices(k=words)) for _ in range(inputs)] for _ in range(requests)]


def ask_server(http: httpx.Client, task: str, texts: Sequence[str]) -> None:
    if task == "embed":
        http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
    else:
        http.post("/v1/rerank", json={"query": QUERY, "documents": texts}).raise_for_status()


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all a process's threads."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def speed(ask: Callable[[Sequence[str]], object], requests: Requests, clock_s: Callable[[], float]) -> float:
    """Return how many inputs a second `ask` gets through."""
    started_s = clock_s()
    for texts in requests:
        ask(texts)
    return sum(map(len, requests)) / (clock_s() - started_s)


@contextmanager
def llama_server(task: str, path: Path, options: argparse.Namespace) -> Iterator[tuple[str, int]]:
    """Run llama-server on a free loopback port for the length of the block, and yield its URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {options.threads} -ngl {0 if options.device == 'cpu' else 99}"
    command = [options.llama_server, "-m", path, *flags.split(), "--embeddings" if task == "embed" else "--reranking"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        yield f"http://127.0.0.1:{port}", process.pid
                        return
                time.sleep(0.1)
            raise SystemExit(f"llama-server exited with status {process.returncode}")
        finally:
            process.terminate()


def compare(task: str, path: Path, options: argparse.Namespace) -> None:
    """Print a row for each case. The library runs with full batches and with small ones, and its fastest way counts."""
    with ExitStack() as stack:

        def over_http(url: str, pid: int) -> Runner:
            http = stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))
            return partial(ask_server, http, task), partial(cpu_seconds, pid) if options.cpu_time else time.perf_counter

        flags = [str(path), "--device", options.device, "--threads", str(options.threads)]
        server = stack.enter_context(local_server(flags))
        runners = [over_http(server.url, server.process.pid)]
        if options.llama_server:
            runners.append(over_http(*stack.enter_context(llama_server(task, path, options))))
        else:
            other = PooledPeer(stack.enter_context(peer.loaded(path, on_card=options.device != "cpu")), options.threads)
            stack.callback(other.close)
            clock_s = time.process_time if options.cpu_time else time.perf_counter
            runners += [(partial(other.vectors, per_batch=count), clock_s) for count in (MAX_SEQUENCES, 4, 1)]
        for case in options.cases:
            requests = requests_of(case)
            for ask, _ in runners:
                ask(requests[0][:4])
            rounds = [[speed(ask, requests, clock) for ask, clock in runners] for _ in range(options.rounds)]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {task} | {case} | {ours:.1f} | {max(theirs):.1f} | {ours / max(theirs):.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--type", default="F16", help="the weight type; by default %(default)s")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-server", metavar="PATH", help="compare with this program, and not with the library")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine")
    options = parser.parse_args()
    print(
        options.llama_server or peer.description(),
        "| task | case | Parkade, inputs a second | llama.cpp | ratio |",
        sep="\n",
    )
    print("| --- " * 5 + "|")
    for task in options.tasks:
        compare(task, locate(MODELS[task], options.type), options)


if __name__ == "__main__":
    main()
