"""Starts llama.cpp's `llama-server` with each of its settings for speculation."""

import json
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from api.client.connection import Client, ServerError
from api.client.launch import stop
from api.client.llama_bench import ALL_LAYERS, PeerFailed

START_TIMEOUT_S, POLL_S = 600, 0.05
FOUR_TOKENS = " one two three four"
UNCOUNTED_STEPS, COUNTED_STEPS = 64, 12  # The former are prefilled at once.


def _ngram(kind: str, match_tokens: int, draft_tokens: int) -> str:
    return f"--spec-{kind}-size-n {match_tokens} --spec-{kind}-size-m {draft_tokens}"


def _draft(draft_tokens: int, min_chance: float) -> str:
    return f"--spec-draft-n-max {draft_tokens} --spec-draft-p-min {min_chance}"


# A step of 4, 8, 16 or 32 rows suits llama.cpp's CPU kernels, which take four rows at a time. Its default n-grams are
# made for long contexts on a card, and would seldom match here. Where both are named, the n-grams go first.
SETTINGS = (
    f"--spec-type ngram-simple {_ngram('ngram-simple', 3, 7)}",
    f"--spec-type ngram-map-k {_ngram('ngram-map-k', 4, 15)}",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 31",
    f"--spec-type draft-simple {_draft(3, 0)}",
    f"--spec-type draft-simple {_draft(3, 0.5)}",
    f"--spec-type draft-simple {_draft(7, 0.7)}",
    f"--spec-type ngram-simple,draft-simple {_ngram('ngram-simple', 4, 7)} {_draft(3, 0)}",
    f"--spec-type ngram-simple,draft-simple {_ngram('ngram-simple', 6, 15)} {_draft(3, 0.5)}",
)


def remembers_answers(setting: str) -> bool:
    """Return whether a setting drafts from earlier requests, and so could replay its own answer to the same prompt."""
    return any(word in setting for word in ("ngram-mod", "ngram-cache", "--spec-default"))


def uses_draft_model(setting: str) -> bool:
    return "draft-simple" in setting


@dataclass(frozen=True)
class LlamaServer:
    """A `llama-server` program, and what all its settings share."""

    program: str
    target: Path
    draft: Path
    threads: int
    context_tokens: int
    on_card: bool

    @cached_property
    def version(self) -> str:
        return next(iter(re.findall(r"version: (.+)", self._output("--version"))), "of an unknown version")

    @cached_property
    def samples_drafts(self) -> bool:
        """Whether it has rejection sampling, which accepts more drafted tokens when the temperature is above 0."""
        return "--spec-draft-sampling" in self._output("--help")

    def faster_attention(self) -> str:
        """Return the `--flash-attn` value with which a step of a few rows is faster, some way into a context."""
        milliseconds = {"on": 0.0, "off": 0.0}
        with ExitStack() as stack:
            clients = {value: stack.enter_context(self.serving("", value)) for value in milliseconds}
            for step in range(COUNTED_STEPS + 1):
                body = {"prompt": FOUR_TOKENS * (UNCOUNTED_STEPS + step), "n_predict": 1, "temperature": 0}
                for value, client in clients.items():
                    prompt_ms = json.loads(client.post("/completion", body))["timings"]["prompt_ms"]
                    milliseconds[value] += prompt_ms if step else 0
        return min(milliseconds, key=milliseconds.__getitem__)

    @contextmanager
    def serving(self, setting: str, flash_attention: str) -> Iterator[Client]:
        """Run a server with this setting on a free loopback port. Raise PeerFailed if it does not start."""
        layers = ALL_LAYERS if self.on_card else 0
        options = {"-m": self.target, "-t": self.threads, "-c": self.context_tokens, "-np": 1, "-ngl": layers}
        options |= {"-fa": flash_attention, "--cache-ram": 0, "--host": "127.0.0.1", "--port": 0}
        if uses_draft_model(setting):
            options |= {"-md": self.draft, "-td": self.threads, "-ngld": layers}
            options |= {"--spec-draft-sampling": "probabilistic"} if self.samples_drafts else {}
        command = [self.program, *(str(word) for option in options.items() for word in option), *shlex.split(setting)]
        with tempfile.NamedTemporaryFile(prefix="llama-server-", suffix=".log") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                with Client(_wait_for_url(process, Path(log.name))) as client:
                    yield client
            except ServerError as error:
                raise PeerFailed(str(error)) from None
            finally:
                stop(process)

    def _output(self, *arguments: str) -> str:
        done = subprocess.run([self.program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return done.stdout + done.stderr


def _wait_for_url(process: subprocess.Popen[bytes], log_file: Path) -> str:
    """Return the address that the server logs once its model has loaded."""
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        has_exited, log = process.poll() is not None, log_file.read_text(errors="replace")
        if has_exited:
            raise PeerFailed(f"it did not start: {_reason(log.strip().splitlines())}")
        if found := re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log):
            return found[1]
        time.sleep(POLL_S)
    raise PeerFailed(f"it did not start within {START_TIMEOUT_S} s")


def _reason(lines: Sequence[str]) -> str:
    errors = [line for line in lines if "error" in line.lower()]
    return [*lines[-1:], *errors[:1]][-1] if lines else "it printed nothing"
