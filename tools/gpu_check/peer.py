"""Stage: times llama.cpp and then Parkade on the same file and card.

Both are timed in process. Parkade's times include sampling, and its 16 rows are a drafted tree with logits for every
node. llama.cpp samples nothing, its 16 rows are a prompt with logits for the last, and its faster attention counts.
"""

import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from api.client.llama_bench import LlamaBench, PeerFailed
from benchmarks.measures import LLAMA_CPP, Measure
from engine.backends.cpu.cores import usable_cores
from testkit.devices import cuda_device
from tools.gpu_check import REHEARSING, skip
from tools.gpu_check.models import model_that_fits
from tools.gpu_check.report import save
from tools.gpu_check.rig import TREE_PARENTS, Rig, print_table
from tools.gpu_check.stopwatch import median_s

PREFILL_TOKENS, OUTPUT_TOKENS = (24, 2) if REHEARSING else (512, 64)
MEASURES = DECODE, PREFILL, TREE = (
    Measure("decode", False, OUTPUT_TOKENS, target=1),
    Measure("prefill", True, PREFILL_TOKENS, target=1),
    Measure("16 rows", True, len(TREE_PARENTS), target=1),
)
THROUGH_LIBRARY = [sys.executable, "-m", "tools.gpu_check.peer", "--library"]
NO_PEER = "there is no CUDA build of llama.cpp: give --llama-bench, put it on PATH, or let `make bench` build one"


def parkade_speeds(path):
    with Rig(path, cuda_device()) as rig:
        rig.tune_as_at_start()
        stream = rig.streams(1, PREFILL_TOKENS + OUTPUT_TOKENS)
        steps = {
            DECODE: partial(rig.batch, stream, OUTPUT_TOKENS // 2),  # The peer's mean depth.
            PREFILL: partial(rig.batch, stream, 0, PREFILL_TOKENS, outputs=1),
            TREE: partial(rig.tree, stream, 1),
        }
        return [len(make().rows) / median_s(lambda make=make: rig.run(make())) for make in steps.values()]


def library_speeds(path):
    from benchmarks import peer

    speeds = []
    with peer.loaded(path, on_card=not REHEARSING) as model:
        for flash in (False, True):
            with peer.Peer(model, usable_cores(), flash_attention=flash, on_card=not REHEARSING) as context:
                timers = [context.prefill_speed if each.is_prefill else context.decode_speed for each in MEASURES]
                speeds.append([_median_speed(timer, each.tokens) for timer, each in zip(timers, MEASURES, strict=True)])
    return list(map(max, *speeds))


def _median_speed(timer, tokens):
    """The first two runs are not counted, because llama.cpp captures its graph during them."""
    return sorted([timer(tokens) for _ in range(7)][2:])[2]


def _in_a_process(path):
    """llama.cpp aborts on its errors, and brings a CUDA runtime of its own."""
    run = subprocess.run([*THROUGH_LIBRARY, path], capture_output=True, text=True)
    if run.returncode:
        raise PeerFailed(run.stderr.strip().rpartition("\n")[2] or f"exit status {run.returncode}")
    return json.loads(run.stdout.splitlines()[-1])


def find_peers():
    """Return each llama.cpp that may be tried, in order, as its description and a function from a file to speeds."""
    if given := os.environ.get("GPU_CHECK_LLAMA_BENCH"):
        bench = LlamaBench.parse(given, on_card=True).with_best_attention()
    else:
        bench = LlamaBench.on_path(LLAMA_CPP)
    peers = {bench.description: partial(bench.speeds, threads=usable_cores(), measures=MEASURES)} if bench else {}
    return peers | ({"llama-cpp-python": _in_a_process} if not given and find_spec("llama_cpp") else {})


def peer_speeds(peers, path):
    failures = []
    for description, measure in peers.items():
        try:
            return description, measure(path)
        except PeerFailed as failure:
            failures.append(f"{description}: {failure}")
    return skip("; ".join(failures))


def main(name):
    if not (peers := find_peers()):
        skip(NO_PEER)
    model = model_that_fits(name)
    description, theirs = peer_speeds(peers, model.path())
    save("peer", description)
    rows = []
    for measure, own, other in zip(MEASURES, parkade_speeds(model.path()), theirs, strict=True):
        save(measure.name, {"parkade_tokens_per_s": own, "peer_tokens_per_s": other})
        rows.append([measure.name, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}"])
    print_table(["tokens/s", "Parkade", description, "ratio"], rows)
    print(f"{model.name}, over llama.cpp's speed:", ", ".join(f"{label} {ratio}x" for label, *_, ratio in rows))


if __name__ == "__main__":
    if sys.argv[1] == "--library":
        print(json.dumps(library_speeds(Path(sys.argv[2]))))
    else:
        main(sys.argv[1])
