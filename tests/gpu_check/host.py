"""Stage: this Python has what the others import, and the C library exists, whose `interleave` the upload uses."""

import os
import platform
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module

from tests.gpu_check import ROOT


def build_library():
    """As installing the project would, but with no need of pip or a network."""
    [library] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    target = ROOT / (library["name"].replace(".", "/") + ".abi3.so")
    sources = (ROOT / library["sources"][0]).parent.iterdir()
    if target.exists() and target.stat().st_mtime >= max(source.stat().st_mtime for source in sources):
        return
    print(f"building {target.relative_to(ROOT)}")
    flags = ["-shared", "-fPIC", *library["extra-compile-args"], *(f"-l{name}" for name in library["libraries"])]
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *library["sources"], *flags, "-o", target], check=True)


def main():
    build_library()
    try:
        for name in ("engine", "gguf", "hypothesis", "pytest_timeout", "rich"):
            import_module(name)
    except ModuleNotFoundError as error:
        version = "{}.{}".format(*sys.version_info)
        return (
            f"{error.name} is missing: with a network, run `make gpu-kit KIT_PYTHON={version}`, adding its package to "
            "KIT if need be, and bring build/gpu-kit along"
        )
    print(f"Python {platform.python_version()} at {sys.executable}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
