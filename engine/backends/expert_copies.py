"""Copies the host's experts to the cards: whole layers for a step that streams them, and single ones into the cache."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import structlog
from numpy.typing import NDArray

from engine.backends.device import Device
from engine.memory.expert_cache import Slot
from engine.memory.ledger import Buffer
from engine.memory.pool import MemoryPool
from engine.models.host_experts import HostExperts
from engine.models.partition import Segment

log = structlog.get_logger()


class ExpertCopies:
    """Pins the host's experts, fills each card's expert cache, and tells the kernels where the copies are."""

    def __init__(self, layers: Sequence[HostExperts], pools: Sequence[MemoryPool], devices: Sequence[Device]) -> None:
        self._layers, self._pools, self._devices = layers, pools, devices
        self._cards = [pools[site] for site in sorted({layer.card for layer in layers})]

    @property
    def changes(self) -> int:
        """A count that grows whenever `addresses` may have changed."""
        return sum(pool.ledger.changes + pool.expert_cache.changes for pool in self._cards) if self._cards else 0

    def addresses(self) -> NDArray[np.uint64] | None:
        """Return, by group of weights, the address of each layer's staging buffer and each cached expert, or else 0."""
        if not self._layers:
            return None
        table = np.zeros(self._layers[-1].first_group + self._layers[-1].count, np.uint64)
        for pool in self._cards:
            for layer in pool.host_experts if pool.staging else ():
                table[layer.group.index] = pool.staging_for(layer).buffer.address
            for layer, addresses in zip(pool.expert_cache.layers, pool.expert_cache.addresses, strict=True):
                table[layer.first_group : layer.first_group + layer.count] = addresses[: layer.count]
        return table

    def pin(self) -> None:
        """Pin the experts that may be streamed, which must be loaded. If that is refused, stop streaming for good.

        Those that were pinned are then unpinned, or they would use up the system's quota, which the driver needs too.
        """
        streamed = [layer for layer in self._layers if self._pools[layer.card].min_streamed_rows]
        if all(self._devices[layer.card].pin(self._source(layer)) for layer in streamed):
            return
        for pool in self._pools:
            pool.min_streamed_rows = 0
        for layer in streamed:
            self._devices[layer.card].unpin(self._source(layer))
        log.warning("notice", message="the host's experts could not be pinned, so they are not streamed")

    def stream(self, segments: Iterable[Segment]) -> "ExpertStream":
        """Start streaming the experts that the segments of one step are about to use."""
        return ExpertStream([each.streamed for each in segments if each.streamed], self._pools, self._start_layer)

    def refill_caches(self) -> None:
        """Count a step that is about to use the expert caches, refill each that is due, and wait for its copies."""
        for site, pool in enumerate(self._pools):
            if pool.expert_cache.count_step():
                try:
                    self._refill(site)
                except BaseException:
                    pool.expert_cache.clear()
                    raise

    def _refill(self, site: int) -> None:
        device, waits = self._devices[site], []

        def copy(layer: HostExperts, expert: int, slot: Slot) -> None:
            for source_offset, offset, nbytes in layer.parts_of(expert):
                target, source = slot.slab.buffer, self._source(layer)
                waits.append(device.fetch(target, slot.offset + offset, source, source_offset, nbytes))

        self._pools[site].expert_cache.refill(device.allocate, copy)
        for wait in waits:
            wait()

    def _start_layer(self, layer: HostExperts) -> Callable[[], None]:
        target = self._pools[layer.card].staging_for(layer).buffer
        return self._devices[layer.card].fetch(target, 0, self._source(layer), 0, layer.group.nbytes)

    def _source(self, layer: HostExperts) -> Buffer:
        return self._pools[layer.host].weights[layer.group.index].buffer


class ExpertStream:
    """One step's copies into the staging buffers. While a card computes from one, the next layer fills another."""

    def __init__(
        self,
        layers: Iterable[HostExperts],
        pools: Sequence[MemoryPool],
        start: Callable[[HostExperts], Callable[[], None]],
    ) -> None:
        self._start = start
        self._unstarted = [deque[HostExperts]() for _ in pools]  # By card.
        self._waits: dict[HostExperts, Callable[[], None]] = {}
        for layer in layers:
            self._unstarted[layer.card].append(layer)
        for card, pool in enumerate(pools):
            for _ in pool.staging:
                self._start_next(card)

    @contextmanager
    def using(self, layer: HostExperts) -> Iterator[None]:
        """Wait for a layer's copy. The block must wait for its kernels, because its end hands the buffer on."""
        self._waits.pop(layer)()
        yield
        self._start_next(layer.card)

    def _start_next(self, card: int) -> None:
        if self._unstarted[card]:
            layer = self._unstarted[card].popleft()
            self._waits[layer] = self._start(layer)
