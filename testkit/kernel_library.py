"""Builds the CPU kernels with another compiler or other flags than the installed library has."""

import os
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def build_kernels(compiler, folder, flags=()):
    """Build the library in `folder` and return its path. `flags` come after the package's own, so they win."""
    [module] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    command = [*compiler, "-fPIC", *module["extra-compile-args"], *WARNINGS, *flags]

    def compile_file(source):
        target = folder / Path(source).with_suffix(".o").name
        subprocess.run([*command, "-c", source, "-o", target], cwd=ROOT, check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(compile_file, module["sources"]))
    subprocess.run([*command, "-shared", *objects, "-lm", "-o", folder / "kernels.so"], check=True)
    return folder / "kernels.so"
