"""Runs the `llama-bench` programs of `parkade bench --llama-bench`, on the server's file, device and threads."""

import os
from collections.abc import Sequence
from dataclasses import replace

import psutil

from api.client.connection import Client
from api.client.llama_bench import LlamaBench, PeerFailed, Workload
from api.client.measure import Traffic
from api.config.arguments import Flag, Given, what_each_takes
from api.config.sources import configure
from api.errors import UsageError
from engine.backends.cpu.cores import usable_cores
from engine.files import ModelFile, locate

MEMORY_OVER_WEIGHTS = 2  # llama-bench may hold both the mapped file and a repacked copy.


class Peers:
    """The programs to compare with, and their speeds so far.

    They take turns with the server if there is room for both, so that the machine's drift affects all alike. Otherwise,
    and always on a card, they run after the server has stopped.
    """

    def __init__(
        self,
        commands: Sequence[str],
        command_line: Sequence[Given],
        own_flags: Sequence[Flag],
        workloads: Sequence[Workload],
    ) -> None:
        """Check the `--llama-bench` values in `commands`. Raise UsageError if one is bad, or if no MODEL is given."""
        for_server = [given for given in command_line if given.name not in what_each_takes(own_flags)]
        if not for_server:
            raise UsageError("--llama-bench needs a MODEL, so that both engines run the same file")
        self._benches = [LlamaBench.parse(text).with_best_attention() for text in commands]
        if len({each.name for each in self._benches}) < len(commands):
            raise UsageError("two peers have the same name; give each its own, with --llama-bench NAME=PATH")
        self._settings, self._workloads = configure(for_server, os.environ).settings, workloads
        self._runs: dict[str, dict[str, list[float]]] = {}
        self._rounds, self._fit_beside_server = 0, False
        self.failures: dict[str, str] = {}  # The reason, by the peer's name.

    def match(self, client: Client) -> Traffic:
        """Take the file and device of the server that has started, and return the tokens that it should be timed on."""
        self._path = locate(self._settings.model, self._settings.convert_to)
        file = ModelFile(self._path)
        on_card = any(each["device"] != "cpu" for each in client.status()["memory"])
        self._benches = [replace(each, on_card=on_card) for each in self._benches]
        needed_bytes = MEMORY_OVER_WEIGHTS * sum(tensor.nbytes for tensor in file.tensors.values())
        self._fit_beside_server = not on_card and needed_bytes < psutil.virtual_memory().available
        return Traffic.fair_for(file)

    def take_turn(self) -> None:
        """Run each peer once, if it fits beside the server."""
        if self._fit_beside_server:
            self._run_round()

    def finish(self, rounds: int) -> dict[str, dict[str, list[float]]]:
        """Run the rounds that are left, and return the tokens per second in each, by peer and workload."""
        while self._rounds < rounds:
            self._run_round()
        return self._runs

    def _run_round(self) -> None:
        self._rounds += 1
        for bench in self._benches:
            if bench.name in self.failures:
                continue
            try:
                speeds = bench.speeds(self._path, self._settings.threads or usable_cores(), self._workloads)
            except PeerFailed as failure:
                self.failures[bench.name] = str(failure)
            else:
                for workload, speed in zip(self._workloads, speeds, strict=True):
                    self._runs.setdefault(bench.name, {}).setdefault(workload.name, []).append(speed)
