"""One model's memory on one device: weights, sequence state and scratch, and what any step would cost in them."""

from engine.memory.footprint import Footprint
from engine.memory.ledger import Item, Lease, Ledger, Shortfall
from engine.memory.pages import PagePool
from engine.models.model import Model
from engine.programs.program import Shape


class MemoryPool:
    def __init__(self, ledger: Ledger, model: Model, footprint: Footprint) -> None:
        self.ledger = ledger
        self.pages = PagePool(ledger, model.page_bytes)
        self.weights: list[Lease] = []  # One for each of the model's groups, so that layers can come and go singly.
        self.scratch: Lease | None = None
        self.standing: dict[Item, Lease] = {}
        self._model, self._footprint = model, footprint
        self._standing_sizes = {
            item: ledger.charge(nbytes) for item, nbytes in footprint.standing(model.op_count).items()
        }
        self._scratch_sizes: dict[Shape, int] = {}
        self._weight_sizes = [ledger.charge(group.nbytes) for group in model.weight_groups]
        self.weight_bytes = sum(self._weight_sizes)
        self.recurrent_bytes = ledger.charge(model.recurrent_bytes)  # For each sequence, however long.

    def scratch_bytes(self, shape: Shape) -> int:
        if shape not in self._scratch_sizes:
            program = self._model.program(shape)
            nbytes = program.scratch_bytes + self._footprint.workspace_bytes(program)
            self._scratch_sizes[shape] = self.ledger.charge(nbytes)
        return self._scratch_sizes[shape]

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

    def lease_standing(self) -> None:
        for item, nbytes in self._standing_sizes.items():
            if item not in self.standing:
                [self.standing[item]] = self.ledger.take(item, [nbytes])

    def release_standing(self) -> None:
        while self.standing:
            self.ledger.release(self.standing.popitem()[1])

    def lease_weights(self) -> None:
        self.weights = self.ledger.take(Item.TARGET, self._weight_sizes)

    def release_weights(self) -> None:
        while self.weights:
            self.ledger.release(self.weights.pop())

    def lease_recurrent(self) -> Lease | None:
        """One sequence's recurrent state, if the model keeps any. It need not be zeroed: position 0 never reads it."""
        return self.ledger.take(Item.RECURRENT, [self.recurrent_bytes])[0] if self.recurrent_bytes else None

    def release_recurrent(self, lease: Lease | None) -> None:
        if lease is not None:
            self.ledger.release(lease)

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
