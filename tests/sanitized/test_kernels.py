"""The kernel tests again, on a build with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.kernel_library import ROOT, build_kernels

FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

OVERRUN = """
from engine.backends.cpu import abi, device, lowering
from engine.programs import ops
from engine.programs.operands import Extent, Rows
from testkit.workbench import chain, run_on
import os

def one_too_wide(program):
    records = lowering.lower(program)
    records[0].out_width += 1
    return records

device.lower = one_too_wide
cpu = device.CpuDevice(1, library=abi.load_library(os.environ["KERNEL_LIBRARY"]))
run_on(cpu, None, [ops.SwiGLU(Rows(Extent.ROWS, 16), Rows(Extent.ROWS, 16))], {}, chain([0]))
"""


@pytest.fixture(scope="module")
def sanitized_python(tmp_path_factory):
    runtime = subprocess.run(["cc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if not Path(runtime).is_absolute():
        pytest.skip("the C compiler has no libasan")
    library = build_kernels(["cc"], tmp_path_factory.mktemp("sanitized"), FLAGS)
    variables = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "KERNEL_LIBRARY": str(library)}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True
    )


def test_the_kernel_tests_pass_under_sanitizers(sanitized_python):
    run = sanitized_python(
        "-m",
        "pytest",
        "tests/engine/backends/kernels",
        "-k",
        "not cuda",
        "-qx",
        "--capture=sys",
        "-p",
        "no:cacheprovider",
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


def test_a_planted_overrun_is_caught(sanitized_python):
    assert "AddressSanitizer: use-after-poison" in sanitized_python("-c", OVERRUN).stderr
