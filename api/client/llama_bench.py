"""Times a peer engine by running its `llama-bench` program, whether that is llama.cpp's own or a fork's."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import msgspec

from api.errors import UsageError

TIMEOUT_S = 3600
ALL_LAYERS = 999
REPEATS_ON_CARD = 5  # On a card, a repeat takes far less time than loading the model does.
BOTH_ATTENTION_PATHS = ("-fa", "0,1")


class PeerFailed(RuntimeError):
    """A peer engine cannot run this model. The benchmark goes on with the other engines."""


@dataclass(frozen=True)
class Workload:
    """A prefill or a decode to be timed, and its length."""

    name: str
    is_prefill: bool
    tokens: int  # For each stream.

    @property
    def label(self) -> str:
        return f"{'prefill' if self.is_prefill else 'decode'} {self.tokens}"


class _Test(msgspec.Struct):
    """One record of llama-bench's JSON output."""

    n_prompt: int
    n_gen: int
    n_threads: int
    avg_ts: Annotated[float, msgspec.Meta(gt=0)]
    n_depth: int = 0
    gpu_info: str = ""
    backends: str = ""
    cuda: bool = False  # Forks and older builds have this in place of `backends`.

    @property
    def used_cuda(self) -> bool:
        return bool(self.gpu_info) and (self.cuda or "CUDA" in self.backends)


@dataclass(frozen=True)
class LlamaBench:
    """A `llama-bench` command, and the name under which its speeds are reported."""

    name: str
    command: Sequence[str]
    on_card: bool = False

    @classmethod
    def on_path(cls, name: str) -> Self | None:
        """Return the `llama-bench` on PATH, if there is one, set to run on the card."""
        found = shutil.which("llama-bench")
        return cls(name, [found, *BOTH_ATTENTION_PATHS], on_card=True) if found else None

    @classmethod
    def parse(cls, text: str, *, on_card: bool = False) -> Self:
        """Parse a `--llama-bench` value, `[NAME=]PATH [ARGUMENT ...]`, which is quoted as for a shell."""
        named = re.fullmatch(r"([\w.+-]+)=(.*)", text, re.DOTALL)
        name, line = named.groups() if named else ("llama-bench", text)
        try:
            program, *arguments = [line] if shutil.which(line) else shlex.split(line) or [""]
        except ValueError as error:
            raise UsageError(f"--llama-bench {text!r}: {error}") from None
        if not (found := shutil.which(os.path.expanduser(program))):  # noqa: PTH111 (Path would drop a leading "./".)
            raise UsageError(f"--llama-bench: {program!r} is not an executable file")
        return cls(name, [found, *arguments], on_card)

    @property
    def description(self) -> str:
        return shlex.join([Path(self.command[0]).name, *self.command[1:]])

    def with_best_attention(self) -> Self:
        """Return this command, set to try both attention paths unless it has arguments of its own."""
        return self if self.command[1:] else replace(self, command=[*self.command, *BOTH_ATTENTION_PATHS])

    def speeds(self, path: Path, threads: int, measures: Sequence[Workload], repeats: int = 1) -> list[float]:
        """Run llama-bench once, and return its tokens per second for each measure, as the mean of `repeats`.

        If its arguments list several settings, as `-fa 0,1` does, the fastest setting counts.
        """
        wanted = [(each.tokens, 0) if each.is_prefill else (0, each.tokens) for each in measures]
        prompts, outputs = (",".join(map(str, filter(None, counts))) or "0" for counts in zip(*wanted, strict=True))
        layers, repeats = (ALL_LAYERS, max(repeats, REPEATS_ON_CARD)) if self.on_card else (0, repeats)
        options = {"-m": path, "-t": threads, "-p": prompts, "-n": outputs, "-ngl": layers, "-r": repeats}
        if self.on_card:
            options["-sm"] = "none"  # One card, as Parkade takes for a model that fits.
        for option, long_name in (("-ngl", "--n-gpu-layers"), ("-sm", "--split-mode")):
            if {option, long_name} & set(self.command):  # It would run with both values, and ours might not fit.
                options.pop(option, None)
        output = self._output([str(word) for option in options.items() for word in option])
        tests = [test for test in _tests_in(output) if test.n_threads == threads and not test.n_depth]
        if self.on_card and not all(test.used_cuda for test in tests):
            raise PeerFailed("it did not run on the card: it must be built with -DGGML_CUDA=on")
        found = [[test.avg_ts for test in tests if (test.n_prompt, test.n_gen) == tokens] for tokens in wanted]
        if missing := [measure.label for measure, speeds in zip(measures, found, strict=True) if not speeds]:
            raise PeerFailed(f"its output has no speed for {' or '.join(missing)}")
        return list(map(max, found))

    def _output(self, options: Sequence[str]) -> str:
        command = [*self.command, *options, "-o", "json"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
        except OSError as error:
            raise PeerFailed(f"it did not start: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise PeerFailed(f"it took over {TIMEOUT_S} s") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            reasons = [line for line in lines if re.search("error|assert", line, re.IGNORECASE)] or lines
            ending = f"exit status {done.returncode}" if done.returncode > 0 else f"killed by signal {-done.returncode}"
            raise PeerFailed(": ".join([ending, *reasons[-1:]]))
        return done.stdout.decode(errors="replace")


def _tests_in(output: str) -> Iterator[_Test]:
    """Yield the records in the output. Each is parsed alone, because forks print notices inside the JSON array."""
    for brace in re.finditer("{", output):
        with suppress(ValueError, msgspec.ValidationError):
            yield msgspec.convert(json.JSONDecoder().raw_decode(output, brace.start())[0], _Test)
