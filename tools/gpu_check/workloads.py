"""Stages: time three whole jobs on the 27B's shapes. The weights are random, so only the times mean anything."""

import math
import statistics
import sys
import time
from functools import partial
from unittest.mock import patch

import numpy as np

from api.client.connection import Client
from engine.compression import heads
from engine.files import ModelFile
from engine.files.blocks import BF16
from engine.models.scoring_model import ScoringModel
from engine.programs import ops
from engine.programs.kv_config import CacheType, KVConfig
from engine.units import GIB
from testkit import drafting
from testkit.devices import cuda_device
from testkit.models import drafts
from testkit.models.llama import VOCAB_SIZE, random_blocks
from tools.gpu_check import REHEARSING, serving, work_folder
from tools.gpu_check.clients import ask
from tools.gpu_check.models import LARGEST, MODELS, llama, model_that_fits
from tools.gpu_check.report import save
from tools.gpu_check.rig import Rig, tune_as_at_start
from tools.gpu_check.stopwatch import median_s

DEEP_TOKENS, SOURCE_TOKENS, CYCLES = (520, 1500, 3) if REHEARSING else (100_000, 131_072, 30)
DRAFT_WIDTH, AIMED_CYCLE_MS = 15, 32
DRAFTER = MODELS["0.6b"]
DFLASH, DFLASH2 = drafts.QWEN36_27B, drafts.QWEN38_27B_DFLASH2
if REHEARSING:
    _SIZES = {"layers": 2, "width": 64, "heads": 1, "kv_heads": 1, "ffn": 64, "vocabulary": VOCAB_SIZE + 48}
    DRAFTER = llama("tiny-drafter", usual=BF16, finer=BF16, **_SIZES)
    DFLASH = drafts.TINY | {"hidden_size": 256, "vocab_size": VOCAB_SIZE + 48, "block_size": 16, "num_hidden_layers": 1}
    DFLASH["layer_types"] = ["full_attention"]
    DFLASH2 = DFLASH | drafts.DFLASH2


def time_deep_steps(cache_type):
    """Time one row and a tree of 16 over a long cache with its usual tail: the whole step, and its attention."""
    kv_config, figures = KVConfig.of(cache_type, cache_type), []
    with Rig(model_that_fits(LARGEST, 3 * GIB).path(), cuda_device(), kv_config=kv_config) as rig:
        rig.tune_as_at_start()
        stream = rig.streams(1, DEEP_TOKENS + 16, step_tokens=16)
        for name, make in {"1 row": rig.batch, "tree of 16": rig.tree}.items():
            batch = make(stream, DEEP_TOKENS)
            step_s = median_s(partial(rig.run, batch))
            rig.logits(batch)  # Raises if the step computed rubbish.
            attending = [each for each in rig.launches(batch) if any(type(op) is ops.Attend for op in each.sources)]
            graph = rig.capture(attending)
            attention_s = statistics.median(rig.device.card.time_s(graph) for _ in range(1 if REHEARSING else 9))
            save(name, {"step_s": step_s, "attention_s": attention_s})
            figures.append(f"{name} takes {1e3 * step_s:.2f} ms, of which attention {1e3 * attention_s:.2f}")
    return f"{DEEP_TOKENS} tokens deep in {cache_type.name}, {'; '.join(figures)}"


def write_dflash(name, config):
    """Write a BF16 checkpoint, with each matrix cut from one run of noise."""
    if (folder := work_folder() / name).exists():
        return folder
    unfinished = work_folder() / f"{name}-{time.time_ns()}"
    path, shapes = drafts.write_sparse_checkpoint(unfinished, config) / "model.safetensors", drafts.shapes_of(config)
    noise = random_blocks(BF16, 1, 2**20 + 7, np.random.default_rng(0), config["hidden_size"] ** -0.5).view(np.uint16)
    one = np.array([0x3F80], np.uint16)
    with path.open("r+b") as file:
        file.seek(-2 * sum(map(math.prod, shapes.values())), 2)
        for shape in shapes.values():
            file.write(np.resize(noise if len(shape) > 1 else one, shape).data)
    return unfinished.rename(folder)


class VerifyingAll(drafting.Eager):
    def nodes_worth_verifying(self, streams, chances, drafting_s):
        return len([*chances])


def time_dflash_cycle(name, config):
    """Time the scheduler's whole turn: drafting, verifying, and keeping what was accepted.

    A random draft is sure of nothing, so once it has run, its candidates are replaced by a full tree of wrong ones.
    A turn leaves its followup running, and so includes the one before.
    """
    target, device, times_s = model_that_fits(LARGEST, 4.5 * GIB), cuda_device(), []
    vocabulary, max_tokens = target.stand_in.blueprint.vocabulary, 1000
    coach = partial(drafting.Coach, truth_of=lambda job: [1] * max_tokens, vocabulary=vocabulary)
    settings = {"draft": str(write_dflash(name, config)), "budget": DRAFT_WIDTH}
    with drafting.Rig(target.path(), device, coach=coach, pace=VerifyingAll(), **settings) as rig:
        tune_as_at_start(rig.assembly.partition, rig.pools, device, rig.runner)
        job = rig.submit(range(8 if REHEARSING else 100), max_tokens)
        job.top_logprobs, job.message_ends = None, set()
        for _ in range(CYCLES + 3):
            proposed, started_s = job.draft.proposed, time.perf_counter()
            rig.turn()
            if job.draft.proposed - proposed == DRAFT_WIDTH:
                times_s.append(time.perf_counter() - started_s)
    assert len(times_s) >= CYCLES, f"only {len(times_s)} steps verified {DRAFT_WIDTH} drafted tokens"
    save("cycle_s", cycle_s := statistics.median(times_s[1:]))  # The first also loads the draft.
    return f"a cycle of {DRAFT_WIDTH + 1} rows takes {1e3 * cycle_s:.2f} ms (aim on an RTX 3090: {AIMED_CYCLE_MS})"


def made_up_text(client, tokens, seed):
    """Return sentences in the stand-ins' made-up words, of about this many tokens, and a question."""
    rng = np.random.default_rng(seed)
    syllables = [consonant + vowel for consonant in "bcdfgjklmnprstvwxyz" for vowel in "aeiou"]

    def sentences(count):
        picks = rng.integers(len(syllables), size=(count, 10, 2))
        return " ".join(" ".join(syllables[a] + syllables[b] for a, b in words).capitalize() + "." for words in picks)

    tokens_each = len(client.tokenize(sentences(200))) / 200
    return f"{sentences(round(tokens / tokens_each))}\n\nWhere is the bako?"


def time_long_prompt():
    """Time a client's wait for the first token of a compressed prompt. The first also captures graphs."""
    serving.require_server_packages()
    target, drafter, figures = model_that_fits(LARGEST, 3 * GIB).path(), DRAFTER.path(), []
    with serving.server_variables() as variables:
        # Calibration on random weights would choose early layers, and so flatter us. These are the deepest it can.
        deepest = max(ScoringModel(file := ModelFile(drafter), None).taps)
        with patch.dict("os.environ", XDG_CACHE_HOME=variables["XDG_CACHE_HOME"]):
            heads.remember(file, [heads.Head(deepest, 0), heads.Head(deepest - 1 if deepest else 0, 0)])
        subject = serving.Subject(target, False, variables)
        with subject.serving("--no-draft", "--prefill-drafter", drafter) as server, Client(server.url) as client:
            print(serving.record_kernel_check(server))
            for seed, name in enumerate(("first", "second")):
                text, started_s = made_up_text(client, SOURCE_TOKENS, seed), time.perf_counter()
                details = ask(server, text, max_tokens=1, prefill_compression="always").details
                took_s, use, timings = time.perf_counter() - started_s, details["compression"], details["timings"]
                save(name, {"first_token_s": took_s, **use, **timings})
                print(
                    f"{name}: {use['source_tokens']} tokens were cut to {use['kept_tokens']} in "
                    f"{timings['compress_ms'] / 1e3:.2f} s, and read in {timings['prefill_ms'] / 1e3:.2f} s"
                )
                figures.append(f"{took_s:.2f} s")
    return f"the first token after {use['source_tokens']} tokens, compressed, takes {', and then '.join(figures)}"


WORKLOADS = {
    "deep": partial(time_deep_steps, CacheType.q4_0),
    "deep-kvarn": partial(time_deep_steps, CacheType.kvarn4),
    "dflash": partial(time_dflash_cycle, "dflash", DFLASH),
    "dflash2": partial(time_dflash_cycle, "dflash2", DFLASH2),
    "long-prompt": time_long_prompt,
}

if __name__ == "__main__":
    print(WORKLOADS[sys.argv[1]]())
