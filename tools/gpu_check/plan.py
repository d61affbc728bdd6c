"""Lists the stages in order. The most informative come first, in case the time on the card runs out."""

import sys

from tools.gpu_check import ROOT
from tools.gpu_check.stages import Stage

SERVING_CHECKS = ("streams", "cpu", "ngram", "small-draft", "dflash", "mtp", "schema", "compression", "cache", "sleep")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
REHEARSAL_LIMIT_S = 900  # The emulator may first have to build a stage's kernels.


def all_stages(rehearsing):
    files = sorted(ROOT.glob("tests/engine/backends/kernels/test_*.py"))
    suites = {path.stem.removeprefix("test_"): _pytest(path, "cuda") for path in files}
    suites["models"] = _pytest("tests/engine/backends/cuda/test_models.py", "cuda")
    suites["placement"] = _pytest("tests/engine/models/test_partition.py", "card")
    suites["expert-bits"] = [*_pytest("tests/emulated/test_expert_contract.py", "test"), "-m", "emulated"]
    suites["drafts"] = _pytest("tests/engine/speculation", "cuda")
    tools, models = SANITIZER_TOOLS, ("27b", "8b")
    if rehearsing:  # `make test` runs these suites on the emulator, and compute-sanitizer cannot run there.
        suites = {"rowwise": _pytest("tests/engine/backends/kernels/test_rowwise.py", "cuda and norm")}
        tools, models = tools[:1], ("tiny",)

    def for_each_model(name, limit_s):
        return [Stage(f"{name}/{model}", limit_s, _module(name, model)) for model in models]

    stages = [
        Stage("setup/host", 120, _module("host")),
        Stage("setup/card", 60, _module("card")),
        Stage("setup/compile", 1800, _module("compiling")),
        Stage("floors", 60, _module("floors")),
        *(Stage(f"kernels/{name}", 180, command) for name, command in suites.items()),
        *(Stage(f"serve/{name}", 180, _module("serving", name)) for name in (*SERVING_CHECKS, "everything")),
        Stage("graphs", 90, _module("graphs")),
        *for_each_model("parking", 180),
        Stage("experts", 240, _module("experts", "tiny-moe" if rehearsing else "a3b")),
        *for_each_model("race", 390),
        *([] if rehearsing else [Stage("race/0.6b", 120, _module("race", "0.6b"))]),  # For its BF16 weights.
        *for_each_model("timings", 240),
        *for_each_model("peer", 300),
        Stage("workloads/deep", 180, _module("workloads", "deep")),
        Stage("workloads/deep-kvarn", 180, _module("workloads", "deep-kvarn")),
        Stage("workloads/dflash", 180, _module("workloads", "dflash")),
        Stage("workloads/dflash2", 180, _module("workloads", "dflash2")),
        Stage("workloads/long-prompt", 240, _module("workloads", "long-prompt")),
        *for_each_model("ledger", 120),
        *(Stage(f"sanitizer/{tool}", 300, _module("sanitizer", tool)) for tool in tools),
        Stage("profile", 300, _module("profiling")),
    ]
    return [stage._replace(limit_s=REHEARSAL_LIMIT_S) for stage in stages] if rehearsing else stages


def _module(name, *arguments):
    return [sys.executable, "-m", f"tools.gpu_check.{name}", *arguments]


def _pytest(path, selection):
    options = ["-q", "--tb=short", "--maxfail=8", "-rs", "-p", "timeout", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", *options, str(path), "-k", selection]
