"""Checks the CUDA backend on this machine's first card. With OUT set to a folder, the report is also written there."""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.gpu_check import ROOT
from tests.gpu_check.stages import Stage, run_stages

TOTAL_S = 460  # Ending stages that hang can add a little, and the promise is 480.
REHEARSAL = "REHEARSAL on the emulator at tiny shapes: no card was used, and the timings mean nothing"
KIT = ROOT / "build/gpu-kit/{}.{}".format(*sys.version_info)


def all_stages(rehearsing):
    def module(name, *arguments):
        return [sys.executable, "-m", f"tests.gpu_check.{name}", *arguments]

    def pytest(path, selection):
        options = ["-q", "--tb=short", "--maxfail=8", "-rs", "-p", "timeout", "-p", "no:cacheprovider"]
        return [sys.executable, "-m", "pytest", *options, str(path), "-k", selection]

    files = sorted(ROOT.glob("tests/kernels/test_*.py"))
    suites = {path.stem.removeprefix("test_"): pytest(path, "cuda") for path in files}
    suites["models"] = pytest("tests/cuda/test_models.py", "cuda")
    suites["placement"] = pytest("tests/placement/test_division.py", "card")
    suites["drafts"] = pytest("tests/speculation", "cuda")
    tools = ["memcheck", "racecheck", "synccheck"]
    if rehearsing:  # `make test` runs all these on the emulator, and compute-sanitizer cannot.
        suites, tools = {"rowwise": pytest("tests/kernels/test_rowwise.py", "cuda and norm")}, tools[:1]
    return [
        Stage("setup/host", 30, module("host")),
        Stage("setup/card", 45, module("card")),
        *(Stage(f"kernels/{name}", 120 / len(suites), command) for name, command in suites.items()),
        *(Stage(f"sanitizer/{tool}", 75 / len(tools), module("sanitizer", tool)) for tool in tools),
        Stage("graphs", 20, module("graphs")),
        Stage("ledger", 45, module("ledger")),
        Stage("parking", 30, module("parking")),
        Stage("timings", 95, module("timings")),
    ]


def environment(rehearsing, models_folder):
    return os.environ | {
        "REAL_GPU": "0" if rehearsing else "1",
        "GPU_CHECK_MODELS": models_folder,
        # The kit comes last, so it supplies only what is missing.
        "PYTHONPATH": os.pathsep.join([*sys.path, str(KIT)]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # This Python may have any others.
    }


def check(stages, rehearsing, say):
    """Whether nothing failed."""
    started_s = time.monotonic()
    if rehearsing:
        say(REHEARSAL)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        spare_s = TOTAL_S - sum(stage.share_s for stage in stages)
        outcomes = run_stages(stages, environment(rehearsing, folder), say, spare_s)
    card = next((each.verdict for each in outcomes if each.name == "setup/card" and not each.failed), "unknown")
    failed = [each.name for each in outcomes if each.failed]
    say(f"\n== summary\n{REHEARSAL if rehearsing else f'Card: {card}'}")
    for outcome in outcomes:
        say(str(outcome))
    verdict = f"FAILED ({', '.join(failed)})" if failed else "passed"
    say(f"{'The rehearsal' if rehearsing else 'gpu-check'} {verdict} in {time.monotonic() - started_s:.0f} s")
    return not failed


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STAGE", help="after setup, only these, such as kernels or timings")
    parser.add_argument("--rehearse", action="store_true", help="run on the emulator, at tiny shapes")
    arguments = parser.parse_args()
    stages = all_stages(arguments.rehearse)
    for name in arguments.only:
        if not any(stage.name.startswith(name) for stage in stages):
            parser.error(f"no stage is called {name}: there are {', '.join(stage.name for stage in stages)}")
    if arguments.only:
        stages = [stage for stage in stages if stage.name.startswith(("setup", *arguments.only))]

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was stopped"))  # So that the stage is ended too.
    with ExitStack() as stack:
        readers = [sys.stdout]
        if folder := os.environ.get("OUT"):
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                readers.append(stack.enter_context(Path(folder, "gpu-check.txt").open("w")))
            except OSError as error:
                parser.error(f"the report cannot be written to OUT={folder}: {error.strerror}")

        def say(text):
            for reader in readers:
                print(text, file=reader, flush=True)

        return 0 if check(stages, arguments.rehearse, say) else 1


if __name__ == "__main__":
    sys.exit(main())
