"""Allocates KV cache pages from slabs of equal size.

The pool compacts on every release, so it never holds more slabs than its live pages need. As a result, the cost of a
number of pages does not depend on history, a granted page cannot fail through fragmentation, and released memory is
really free.
"""

from array import array
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import ClassVar

from engine.memory.ledger import Item, Lease, Ledger
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.operands import PageKind
from engine.units import MIB, ceil_div

MIN_SLAB_BYTES = 2 * MIB  # One huge page on the host, and one allocation unit on a GPU.
# An encoder's pages last for one step, and the host takes as long to commit 2 MiB as to embed a short text.
MIN_BRIEF_SLAB_BYTES = MIB // 4
MAX_ROUNDING_WASTE = 1 / 32
UNLIMITED_TOKENS = 1 << 40  # What a device holds if its KV does not grow with the context.

PageCounts = Mapping[PageKind, int]  # A kind that is left out counts as 0.


@dataclass(eq=False)
class Slab:
    """One allocation that is divided into a fixed number of KV pages."""

    lease: Lease
    free_offsets: list[int]
    pages: dict[int, "Page"] = field(default_factory=dict)  # By offset.


@dataclass(eq=False)
class Page:
    """The location of one KV cache page: the keys and values of a few tokens, for one device's layers of one kind.

    Releasing other pages can move this one, so its address must be looked up again for each step.
    """

    slab: Slab
    offset: int
    last_move: ClassVar[object] = object()  # It is replaced whenever any page moves.

    @cached_property
    def address(self) -> int:
        return self.slab.lease.buffer.address + self.offset

    @property
    def is_live(self) -> bool:
        """Whether the page has not been released. Afterwards, its place may be another page's."""
        return self.slab.pages.get(self.offset) is self

    def move_to(self, slab: Slab, offset: int) -> None:
        """Record that the page now lives at `offset` in `slab`. The caller must copy the contents."""
        self.slab, self.offset, slab.pages[offset] = slab, offset, self
        vars(self).pop("address", None)
        Page.last_move = object()

    def exchange(self, other: "Page") -> None:
        """Swap the locations of two pages, so that each refers to the other's contents without any copying.

        The caller must hold the ledger's lock.
        """
        slab, offset = self.slab, self.offset
        self.move_to(other.slab, other.offset)
        other.move_to(slab, offset)


class PageAddresses:
    """Packs the addresses of a page table, and keeps them for the next step, whose table is mostly the same or longer.

    Looking up all the pages of a long context would take longer than all the rest of preparing a step.
    """

    def __init__(self) -> None:
        self._pages: list[Page | None] = []
        self._packed, self._last_move = b"", Page.last_move

    def packed(self, pages: list[Page | None]) -> bytes:
        """Return each page's address as a uint64, and 0 for None."""
        has_moved = self._last_move is not Page.last_move
        if not has_moved and pages == self._pages:  # A fast path, since slicing would touch every page.
            return self._packed
        if has_moved or pages[: len(self._pages)] != self._pages:
            self._pages, self._packed, self._last_move = [], b"", Page.last_move
        added = pages[len(self._pages) :]
        self._packed += array("Q", [page.address if page else 0 for page in added]).tobytes()
        self._pages += added
        return self._packed


@dataclass(eq=False)
class Window:
    """A sequence's pages of a kind with a sliding window. They are its page table, less a gap after any sink pages."""

    pages: list[Page] = field(default_factory=list)
    dropped_pages: int = 0  # The length of the gap.

    def slide(self, dropped_pages: int, sink_pages: int) -> None:
        """Widen the gap. The pages left behind move to the end, to be written again, so nothing is leased."""
        sliding = self.pages[sink_pages:] if dropped_pages != self.dropped_pages else []
        if sliding:
            left = (dropped_pages - self.dropped_pages) % len(sliding)
            self.pages = self.pages[:sink_pages] + sliding[left:] + sliding[:left]
        self.dropped_pages = dropped_pages


class PagePool:
    """Hands out KV pages of one kind on one device, leasing and releasing slabs as needed.

    On a device with no layers of that kind `page_bytes` is 0. Pages then cost nothing and are never taken.
    """

    def __init__(self, ledger: Ledger, page_bytes: int, item: Item = Item.KV, *, is_brief: bool = False) -> None:
        self._ledger, self.item = ledger, item
        self.page_bytes = page_bytes
        self.pages_per_slab = next(
            pages
            for pages in count(ceil_div(MIN_BRIEF_SLAB_BYTES if is_brief else MIN_SLAB_BYTES, page_bytes or 1))
            if ledger.charge(pages * page_bytes) <= pages * page_bytes * (1 + MAX_ROUNDING_WASTE)
        )
        self.slab_bytes = ledger.charge(self.pages_per_slab * page_bytes)
        self.live_pages = 0
        self._slabs: list[Slab] = []
        self._full_slabs = 0  # At least this many of the first slabs have no free place.

    def bytes_for(self, pages: int) -> int:
        """Return the bytes that this many pages cost, in whole slabs."""
        return ceil_div(pages, self.pages_per_slab) * self.slab_bytes

    def take(self, pages: int) -> list[Page]:
        """Return `pages` new pages, leasing more slabs if needed. The caller must have checked that they fit."""
        new_slabs = ceil_div(self.live_pages + pages, self.pages_per_slab) - len(self._slabs)
        for lease in self._ledger.take(self.item, [self.slab_bytes] * new_slabs):
            self._slabs.append(Slab(lease, [index * self.page_bytes for index in range(self.pages_per_slab)]))
        self.live_pages += pages
        taken = [Page(slab, offset) for slab, offset in self._claim_places(pages)]
        for page in taken:
            page.slab.pages[page.offset] = page
        return taken

    def release(self, pages: list[Page]) -> None:
        """Free the pages, and compact the rest into as few slabs as possible.

        No step may be in flight, because other pages may move. A move may be: this waits for the piece that it is
        copying, and its next piece finds the pages in their new places.
        """
        if not pages:
            return
        with self._ledger.lock:
            for page in pages:
                del page.slab.pages[page.offset]
                page.slab.free_offsets.append(page.offset)
            self.live_pages -= len(pages)

            # Vacating the emptiest slabs needs the fewest copies. Unallocated slabs are vacated before any others, so
            # that nothing is copied into one.
            self._slabs.sort(key=lambda slab: (slab.lease.is_allocated, len(slab.pages)), reverse=True)
            self._full_slabs = 0
            while len(self._slabs) > ceil_div(self.live_pages, self.pages_per_slab):
                self._vacate(self._slabs.pop())

    def _vacate(self, slab: Slab) -> None:
        for page, (home, offset) in zip(slab.pages.values(), self._claim_places(len(slab.pages)), strict=True):
            if slab.lease.is_allocated:
                home.lease.buffer.copy_from(offset, slab.lease.buffer, page.offset, self.page_bytes)
            page.move_to(home, offset)
        self._ledger.release(slab.lease)

    def _claim_places(self, wanted: int) -> list[tuple[Slab, int]]:
        places: list[tuple[Slab, int]] = []
        while len(places) < wanted:
            if (slab := self._slabs[self._full_slabs]).free_offsets:
                places.append((slab, slab.free_offsets.pop()))
            else:
                self._full_slabs += 1
        return places


class PagePools(dict[PageKind, PagePool]):
    """One device's PagePool for each kind of page, the kind without a window first. It prices pages of all kinds."""

    def __init__(
        self, ledger: Ledger, page_bytes: Mapping[PageKind, int], item: Item = Item.KV, *, is_brief: bool = False
    ) -> None:
        for kind, nbytes in page_bytes.items():
            self[kind] = PagePool(ledger, nbytes, Item.WINDOW if kind.window_tokens else item, is_brief=is_brief)

    def pages_for(self, length: int, step_tokens: int) -> PageCounts:
        """Return the pages of each kind that take one sequence to `length` tokens, in steps of up to `step_tokens`."""
        return {kind: kind.pages_for(length, step_tokens) for kind in self}

    def items_for(self, pages: PageCounts) -> dict[Item, int]:
        """Return the bytes, by item, that these pages cost, in whole slabs."""
        items: dict[Item, int] = {}
        for kind, pool in self.items():
            items[pool.item] = items.get(pool.item, 0) + pool.bytes_for(pages.get(kind, 0))
        return items

    def bytes_for(self, pages: PageCounts) -> int:
        return sum([self[kind].bytes_for(count) for kind, count in pages.items()])

    def tokens_within(self, nbytes: int, step_tokens: int) -> int:
        """Return the longest sequence whose pages fit in `nbytes`, if it grows in steps of up to `step_tokens`."""
        lengths = range(PAGE_TOKENS, UNLIMITED_TOKENS, PAGE_TOKENS)
        fitting = bisect_right(lengths, nbytes, key=lambda length: self.bytes_for(self.pages_for(length, step_tokens)))
        return fitting * PAGE_TOKENS
