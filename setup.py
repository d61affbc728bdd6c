"""Compiles the CPU kernels' files in parallel. pyproject.toml describes everything else about the package."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from setuptools import setup
from setuptools.command.build_ext import build_ext

MAX_COMPILERS = 4  # There are no more large files than this, one for each instruction set.


class BuildKernels(build_ext):
    def build_extension(self, extension):
        self.force = True  # setuptools would not notice that a header has changed.
        if not self._assembles("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"):  # RHEL 9's GCC has it, but not its assembler.
            extension.define_macros.append(("ASSEMBLER_LACKS_AVX_VNNI", None))
        compile_files = self.compiler.compile

        def compile_in_parallel(sources, **options):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILERS)) as threads:
                return list(threads.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)

    def _assembles(self, instruction):
        command = [*self.compiler.compiler_so, "-fno-lto", "-c", "-x", "c", "-", "-o", os.devnull]
        try:
            probe = subprocess.run(command, input=f'__asm__("{instruction}");', capture_output=True, text=True)
        except OSError:  # There is no compiler, which setuptools goes on to report.
            return False
        return probe.returncode == 0


setup(cmdclass={"build_ext": BuildKernels})
