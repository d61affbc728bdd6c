"""Leases the memory in which the sampler's device keeps an answer's tokens, for the presence and frequency penalties.

A history only saves work: without one, each step sends the answer's whole output. So it gives way to all that a step
needs, and no request is refused, narrowed or preempted for it.
"""

from collections.abc import Sequence

from engine.memory.ledger import Item
from engine.memory.pool import MemoryPool
from engine.prefixes.sequence import SequenceState
from engine.prefixes.store import Demand
from engine.scheduling.job import Job
from statemachine import State

TOKEN_BYTES = 4


class Histories:
    """Gives a history to each decoding job whose penalties count its output, oldest first, as far as there is room."""

    def __init__(self, pools: Sequence[MemoryPool]) -> None:
        self._pools = pools
        self._granted_bytes: dict[Job, int] = {}  # From `make_way`, for `lease`.

    def make_way(self, demand: Demand, jobs: Sequence[Job], *, starved: bool) -> Demand:
        """Release the histories that do not fit beside `demand`, and return it less the room of those that do.

        None fits if `starved` (another program holds our memory).
        """
        self._granted_bytes = {}
        wanting = [job for job in jobs if job.sampling.counts_output and job.machine.state is State.DECODING]
        if not wanting:
            return demand
        site, rooms = self._site, list(demand.room_bytes)
        spare_bytes = 0 if starved else demand.spare_bytes(self._pools[site], site)
        for job in wanting:
            assert job.max_tokens is not None
            nbytes = self._pools[site].ledger.charge(job.max_tokens * TOKEN_BYTES)
            if nbytes <= spare_bytes:
                self._granted_bytes[job] = nbytes
                spare_bytes, rooms[site] = spare_bytes - nbytes, rooms[site] - nbytes
            else:
                self.release(job.sequence)
        return demand._replace(room_bytes=rooms)

    def lease(self) -> None:
        """Lease the histories for which the last `make_way` kept room. The caller has evicted what was in that room."""
        granted, self._granted_bytes = self._granted_bytes, {}
        for job, nbytes in granted.items():
            if job.sequence.history is None:
                [job.sequence.history] = self._pools[self._site].ledger.take(Item.PENALTIES, [nbytes])

    def release(self, sequence: SequenceState) -> None:
        """Release a sequence's history, if it has one. No step may be running."""
        if sequence.history:
            self._pools[self._site].ledger.release(sequence.history)
            sequence.history, sequence.stored_output_tokens = None, 0

    @property
    def _site(self) -> int:
        return next(site for site, pool in enumerate(self._pools) if pool.samples)
