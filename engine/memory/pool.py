"""One model's memory on one device: weights, sequence state and scratch, and what any step would cost in them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from engine.memory.footprint import Footprint
from engine.memory.ledger import Item, Lease, Ledger, Shortfall
from engine.memory.pages import Page, PagePool
from engine.models.division import MAIN, Division
from engine.programs.program import Shape


@dataclass
class Holding:
    """One sequence's state on one device."""

    pages: list[Page] = field(default_factory=list)
    recurrent: Lease | None = None  # It need not be zeroed: position 0 never reads it.


class MemoryPool:
    def __init__(self, ledger: Ledger, division: Division, footprint: Footprint, site: int = MAIN) -> None:
        self.ledger = ledger
        self.portion = portion = division.portions[site]
        self.pages = PagePool(ledger, portion.page_bytes)
        self.weights: dict[int, Lease] = {}  # One for each of its groups, so that layers can come and go singly.
        self.scratch: Lease | None = None
        self.standing: dict[Item, Lease] = {}
        self._division, self._footprint, self._site = division, footprint, site
        self._standing_sizes = {
            item: ledger.charge(nbytes) for item, nbytes in footprint.standing(portion.op_count).items()
        }
        self._scratch_sizes: dict[Shape, int] = {}
        groups = portion.weight_groups.values()
        self.weight_bytes = sum(ledger.charge(group.nbytes) for group in groups)
        self.tensor_bytes = sum(group.tensor_bytes for group in groups)
        self.recurrent_bytes = ledger.charge(portion.recurrent_bytes)  # For each sequence, however long.

    def scratch_bytes(self, shape: Shape) -> int:
        if shape not in self._scratch_sizes:
            programs = (each.program for each in self._division.segments(shape) if each.site == self._site)
            sizes = (program.scratch_bytes + self._footprint.workspace_bytes(program) for program in programs)
            self._scratch_sizes[shape] = self.ledger.charge(max(sizes, default=1))
        return self._scratch_sizes[shape]

    def dearest(self, shapes: Iterable[Shape]) -> Shape:
        return max(sorted(shapes), key=self.scratch_bytes)

    def cost(self, sequences: int, pages: int, shape: Shape) -> dict[Item, int]:
        """All that is held while a step of this shape runs, with this many sequences and pages live."""
        return {
            Item.TARGET: self.weight_bytes,
            Item.KV: self.pages.bytes_for(pages),
            **({Item.RECURRENT: sequences * self.recurrent_bytes} if self.recurrent_bytes else {}),
            Item.SCRATCH: self.scratch_bytes(shape),
            **self._standing_sizes,
        }

    def shortfall(self, sequences: int, pages: int, shape: Shape) -> Shortfall | None:
        return self.ledger.shortfall(self.cost(sequences, pages, shape))

    def itemised(self, items: Mapping[Item, int]) -> dict[str, int]:
        """For people, who know a model by the size of its tensors: what padding and rounding add is set apart."""
        rounding_bytes = max(items.get(Item.TARGET, 0) - self.tensor_bytes, 0)
        named = {item.value: nbytes - rounding_bytes * (item is Item.TARGET) for item, nbytes in items.items()}
        return {name: nbytes for name, nbytes in (named | {"rounding": rounding_bytes}).items() if nbytes}

    def lease_standing(self) -> None:
        for item, nbytes in self._standing_sizes.items():
            if item not in self.standing:
                [self.standing[item]] = self.ledger.take(item, [nbytes])

    def release_standing(self) -> None:
        while self.standing:
            self.ledger.release(self.standing.popitem()[1])

    def lease_weights(self) -> None:
        groups = self.portion.weight_groups
        leases = self.ledger.take(Item.TARGET, [group.nbytes for group in groups.values()])
        self.weights = dict(zip(groups, leases, strict=True))

    def release_weights(self) -> None:
        while self.weights:
            self.ledger.release(self.weights.popitem()[1])

    def grow(self, holding: Holding, pages: int) -> None:
        """Give a sequence its recurrent state and this many pages in all, as far as the layers here keep either."""
        if self.recurrent_bytes and holding.recurrent is None:
            [holding.recurrent] = self.ledger.take(Item.RECURRENT, [self.recurrent_bytes])
        if self.pages.page_bytes and pages > len(holding.pages):
            holding.pages += self.pages.take(pages - len(holding.pages))

    def release(self, holdings: Iterable[Holding]) -> None:
        pages = []
        for holding in holdings:
            pages += holding.pages
            if holding.recurrent is not None:
                self.ledger.release(holding.recurrent)
        self.pages.release(pages)  # All at once, so that none is moved only to be released.

    def lease_scratch(self, shape: Shape) -> None:
        """Hold exactly this shape's scratch. A run of like steps keeps one lease, and so allocates once."""
        nbytes = self.scratch_bytes(shape)
        if self.scratch is None or self.scratch.nbytes != nbytes:
            self.release_scratch()
            [self.scratch] = self.ledger.take(Item.SCRATCH, [nbytes])

    def release_scratch(self) -> None:
        if self.scratch is not None:
            self.ledger.release(self.scratch)
            self.scratch = None
