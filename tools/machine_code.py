"""`make cuda-compile`: builds every kernel with NVRTC for every target, with no card, and reads the machine code.

It fails on a spill or a stack frame, on more shared memory than a consumer card has, and where an instruction that a
kernel was written around is missing.
"""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from engine.backends.cuda.catalogue import all_modules
from engine.backends.cuda.module import max_shared_bytes
from engine.backends.cuda.tiles import COMMON_TYPES
from engine.files.blocks import BLOCK_TYPES
from testkit.cubins import disassemble, nvrtc

TARGETS = (75, 86, 89, 90, 120)

INSTRUCTIONS = {
    "dp4a": r"\bIDP\.?4A",
    "int8 mma": r"\bIMMA\b",
    "f16 mma": r"\bHMMA\b",
    "ldmatrix": r"\bLDSM\b",
    "16-byte load": r"\bLDG\.E\S*\.128",
    "16-byte async copy": r"\bLDGSTS\S*\.128",
}


def intended(kernel, target):
    copy = "16-byte async copy" if target >= 80 else "16-byte load"
    is_quantised = not re.search(r"<B?F\d+,", kernel)
    return {
        "product_pipelined": {"f16 mma"} if re.search(r"F16>", kernel) else {"int8 mma", "16-byte load", copy},
        "product_dp4a": {"dp4a", "16-byte load"},
        "product_mma": {"int8 mma", "16-byte load", copy},
        "product_tiled": {"int8 mma", "16-byte load", copy},
        "expert_product": {"int8 mma", "16-byte load"} if is_quantised else set(),
        "product_masked": set() if re.search(r"<B?F\d+>", kernel) else {"int8 mma", "16-byte load", copy},
        "product_thin": {"16-byte load"} if "<F32" in kernel else set(),
        "attend_vectors": {"f16 mma", "ldmatrix", copy},
        "select_entries": {"f16 mma", "16-byte load"},
        "project_streams": {"16-byte load"},
        "delta_rule": {"16-byte load"},
        "attend": {"f16 mma", "ldmatrix"} | (set() if "ragged" in kernel else {copy}),
    }.get(re.split("[< ]", kernel)[0], set())


@dataclass
class Compiled:
    kernel: str
    target: int
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    instructions: set

    @property
    def faults(self):
        faults = [f"no {name}" for name in sorted(intended(self.kernel, self.target) - self.instructions)]
        if self.spill_bytes:
            faults.append(f"{self.spill_bytes} bytes spilled")
        if self.stack_bytes:
            faults.append(f"a stack frame of {self.stack_bytes} bytes")
        if self.shared_bytes > max_shared_bytes(self.target):
            faults.append(f"{self.shared_bytes} bytes of shared memory")
        return faults


def compile_module(module, target):
    cubin, mangled, log = nvrtc(module, target)
    code = disassemble(cubin)
    reports = dict(section.split("'", 1) for section in log.split("Compiling entry function '")[1:])
    for kernel, dynamic_shared_bytes in module.kernels.items():
        report, listing = reports[mangled[kernel]], code[mangled[kernel]]
        static_shared = re.search(r"(\d+) bytes smem", report)
        has_variants = not {"cache.cuh", "vector_attention.cu"}.isdisjoint(module.files)  # They share their names.
        yield Compiled(
            f"{kernel} in {module.name}" if has_variants else kernel,
            target,
            registers=int(re.search(r"Used (\d+) registers", report)[1]),
            spill_bytes=int(re.search(r"(\d+) bytes spill stores", report)[1]),
            stack_bytes=int(re.search(r"(\d+) bytes stack frame", report)[1]),
            shared_bytes=dynamic_shared_bytes + (int(static_shared[1]) if static_shared else 0),
            instructions={name for name, pattern in INSTRUCTIONS.items() if re.search(pattern, listing)},
        )


def is_checked(module, target):
    """Whether to build this module for this target.

    The pipelined matmul is one template, so its rarer weight types are built only for sm_86, the commonest card.
    """
    types = {each for each in BLOCK_TYPES if any(f" {each.name}>" in kernel for kernel in module.kernels)}
    is_rare = "pipelined_matmul.cu" in module.files and not types <= COMMON_TYPES
    return target == 86 or (target >= module.min_compute_capability and not is_rare)


def main(only):
    """Check the kernels and print the table. `only` may name modules, such as Q4_K, and targets, such as 86."""
    if unknown := set(only) - {*map(str, TARGETS), *(module.name for module in all_modules())}:
        return f"no module or target is called {unknown.pop()}"

    def is_named(module):
        return any(module.name == name or module.name.startswith(f"{name}_") for name in only)

    targets = [target for target in TARGETS if str(target) in only] or TARGETS
    modules = [module for module in all_modules() if is_named(module)] or all_modules()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pairs = [(each, target) for each in modules for target in targets if is_checked(each, target)]
        builds = [pool.submit(list, compile_module(*pair)) for pair in pairs]
        results = {(each.kernel, each.target): each for build in builds for each in build.result()}

    columns = [f"sm_{target}" for target in targets]
    table = Table("registers / spilled bytes / shared KiB", *columns, f"instructions ({columns[-1]})", box=box.MARKDOWN)
    for kernel in dict.fromkeys(kernel for kernel, _ in results):
        row = [results.get((kernel, target)) for target in targets]
        cells = (each and f"{each.registers} / {each.spill_bytes} / {each.shared_bytes / 1024:.0f}" for each in row)
        table.add_row(kernel, *cells, ", ".join(sorted(next(filter(None, reversed(row))).instructions)))
    Console(width=200, markup=False, highlight=False).print(table)
    faults = [f"{each.kernel} on sm_{each.target}: {fault}" for each in results.values() for fault in each.faults]
    print(*faults, f"{len(results)} builds, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
