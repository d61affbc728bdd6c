"""Compiles a grammar once in a process of its own, before the server dares to.

llguidance does not bound all of its compiler's work: a long chain of references overflows the stack, and some
intersections of patterns never finish. Neither can be caught or interrupted. This file is also that process's script,
so it imports nothing of the engine.
"""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher

PROCESSOR_S = 2
MEMORY_BYTES = 512 << 20  # Of address space.
_STACK_BYTES = 2 << 20  # A quarter of what the server's threads usually have.
_PATIENCE_S = 60


def survives(grammar: str) -> bool:
    """Whether compiling ends within the limits, in success or in an ordinary error."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=_PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        return False
    if trial.returncode > 0:  # Only a signal is the grammar's doing.
        raise RuntimeError(f"the trial of a grammar could not run: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def _compile(grammar: str) -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, PROCESSOR_S),
        (resource.RLIMIT_AS, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # The system has no such limit, or a lower one.
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()


if __name__ == "__main__":
    _compile(sys.stdin.read())
