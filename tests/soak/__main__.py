"""`make soak`: run the load, print what happened, and exit 1 if Parkade broke a promise."""

import argparse
import json
import sys
from pathlib import Path

import anyio
import httpx

from engine.files import locate
from tests.soak import servers
from tests.soak.crowd import crowd
from tests.soak.verdict import Run, faults, figures
from tests.soak.visits import PATIENCE_S
from tests.soak.watch import watch

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SETTLING_S = 120


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long clients begin requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", metavar="PATH", help="put the load on this llama-server instead, and only report")
    parser.add_argument("--out", type=Path, default=Path("build/soak"), help="the folder for the server's log")
    options = parser.parse_args()

    model, is_ours = locate(MODEL), not options.peer
    command = servers.parkade_command(model) if is_ours else servers.peer_command(options.peer, model)
    options.out.mkdir(parents=True, exist_ok=True)
    log_file = options.out / ("parkade.log" if is_ours else "peer.log")
    run = Run(seconds=60 * options.minutes)
    with servers.limited_server(command, log_file) as (process, url):
        anyio.run(_soak, run, process, url, options.seed, is_ours)
        run.crash_status = process.poll()
    run.exit_status = process.returncode
    if is_ours:
        run.trace = [_record(line) for line in log_file.read_text().splitlines()]

    for name, value in figures(run).items():
        print(f"{name:<44}{value}")
    found = list(faults(run))
    print(*(f"FAULT: {fault}" for fault in found), f"{len(found)} faults. The log is {log_file}.", sep="\n")
    return is_ours and bool(found)


async def _soak(run, process, url, seed, is_ours):
    async def stop_if_it_dies():
        await watch(process, url, run.samples, has_ledger=is_ours)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_if_it_dies)
        with anyio.move_on_after(run.seconds + 2 * PATIENCE_S):
            await crowd(url, seed, run.seconds, run.visits)
            run.clients_finished = True
        if is_ours:
            run.last_status = await _status_at_rest(url)
        tasks.cancel_scope.cancel()


async def _status_at_rest(url):
    status = None
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        with anyio.move_on_after(SETTLING_S):
            while (status := (await http.get("/status")).json())["live"]:
                await anyio.sleep(1)
    return status


def _record(line):
    """Anything that is not the trace, such as a library's dying words, counts as an exception."""
    return json.loads(line) if line.startswith("{") else {"event": "stray", "exception": line}


sys.exit(main())
