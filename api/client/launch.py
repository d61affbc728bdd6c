"""Runs `parkade serve` as a child process on a free loopback port."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from api.errors import CommandError

_POLL_S = 0.02
_STOP_TIMEOUT_S = 30


@dataclass(frozen=True)
class LocalServer:
    """A `parkade serve` child process that is ready for requests, with its URL and the file of its JSON log."""

    url: str
    process: subprocess.Popen[bytes]
    log_file: Path  # The JSON trace. A file, because a pipe that nobody reads would lose lines.


@contextmanager
def local_server(
    arguments: Sequence[str], env: Mapping[str, str] | None = None, *, sets_log_level: bool = True
) -> Iterator[LocalServer]:
    """Start a server with `serve`'s arguments, wait until it is ready, and stop it on the way out.

    The host, port and log settings are overridden. Raises CommandError if the server exits first; there is no timeout.
    Turn `sets_log_level` off if `env` selects version 0.1.0, which has no such flag.
    """
    # -P keeps an `api` folder in the working directory from being taken for this package.
    python = [sys.executable, "-P"]
    overrides = [
        "--host=127.0.0.1",
        "--port=0",
        "--log-format=json",
        *(["--log-level=trace"] if sets_log_level else []),
    ]
    command = [*python, "-m", "api", "serve", *arguments, *overrides]
    with tempfile.NamedTemporaryFile(prefix="parkade-", suffix=".log") as log:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield LocalServer(_wait_for_url(process, Path(log.name)), process, Path(log.name))
        finally:
            stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask a child process to end, and wait for it. It is killed if it takes too long."""
    process.terminate()
    try:
        process.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _wait_for_url(process: subprocess.Popen[bytes], log_file: Path) -> str:
    while True:
        has_exited = process.poll() is not None
        *lines, _ = log_file.read_text(errors="replace").split("\n")
        records = [json.loads(line) if line.startswith("{") else {"message": line} for line in lines]
        for record in records:
            if record.get("event") == "ready":
                return str(record["url"])
        if has_exited:
            last = records[-1] if records else {}
            reason = last.get("message") or last.get("exception") or f"exit status {process.returncode}"
            raise CommandError(f"the server did not start: {reason.removeprefix('parkade: ')}")
        time.sleep(_POLL_S)
