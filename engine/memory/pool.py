"""Leases one model's weights, KV pages, recurrent state and scratch on one device, and computes a step's memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from engine.memory.expert_cache import ExpertCache
from engine.memory.footprint import Footprint
from engine.memory.ledger import Item, Lease, Ledger, Shortfall
from engine.memory.pages import Page, PageCounts, PagePool, PagePools, Window
from engine.models.host_experts import HostExperts
from engine.models.layout import Role
from engine.models.partition import MAIN, Partition
from engine.programs.operands import PageKind
from engine.programs.program import Purpose, Shape

STAGING_BUFFERS = 2  # One is filled while the card computes from the other.


@dataclass(eq=False)
class Holding:
    """The KV pages and recurrent state that one sequence holds on one device."""

    pages: list[Page] = field(default_factory=list)  # Those of the kind without a window.
    recurrent: Lease | None = None  # It need not be zeroed: position 0 never reads it.
    windows: dict[PageKind, Window] = field(default_factory=dict)

    def slide_windows(self, computed_tokens: int) -> None:
        """Reuse for later tokens the pages that no step will read again. Only committed tokens may be counted."""
        for kind, window in self.windows.items():
            window.slide(kind.dropped_pages(computed_tokens), kind.sink_pages)


class MemoryPool:
    """Holds one model's leases on one device, and computes how much memory a step would need there."""

    weights_item, kv_item, recurrent_item, scratch_item = Item.TARGET, Item.KV, Item.RECURRENT, Item.SCRATCH

    def __init__(self, ledger: Ledger, partition: Partition, footprint: Footprint, site: int = MAIN) -> None:
        self.ledger, self.model = ledger, partition.model
        self.shard = shard = partition.shards[site]
        self.page_pools = PagePools(ledger, shard.page_bytes, self.kv_item, is_brief=self.model.reads_whole)
        self.pages = next(iter(self.page_pools.values()))  # Those of the kind without a window.
        self.weights: dict[int, Lease] = {}  # By weight group, so that layers can be parked one at a time.
        self.scratch: Lease | None = None
        self.fixed_leases: dict[Item, Lease] = {}
        self._partition, self.footprint, self._site = partition, footprint, site
        self.fixed_sizes = {
            item: ledger.charge(nbytes) for item, nbytes in footprint.fixed_sizes(shard.op_count).items()
        }
        self._scratch_sizes: dict[Shape, int] = {}
        self.unloaded: list[int] = []  # The weight groups that are leased but not yet read from the file.
        self.rollback_bytes = 0  # How much of the current scratch is the rollback tape.
        self._streaming_scratch_bytes = 0  # How much larger it is because the step streams experts.
        groups = shard.weight_groups.values()
        self.weight_bytes = sum(ledger.charge(group.nbytes) for group in groups if not group.role.is_draft)
        self.tensor_bytes = sum(group.tensor_bytes for group in groups if not group.role.is_draft)
        self._context_bytes, self.draft_bytes = (
            sum(ledger.charge(group.nbytes) for group in groups if group.role is role)
            for role in (Role.DRAFT_CONTEXT, Role.DRAFT)
        )
        self._tape_sizes: dict[Shape, int] = {}
        self.recurrent_bytes = ledger.charge(shard.recurrent_bytes)  # For each sequence, however long.
        self.host_experts = [layer for layer in partition.host_experts if layer.card == site]
        self.expert_cache = ExpertCache(ledger, self.host_experts if partition.caches_experts else ())
        self.min_streamed_rows = partition.min_streamed_rows  # It becomes 0 if the host's experts cannot be pinned.
        self.staging: list[Lease] = []  # The layers take turns with these, in a step that streams their experts.
        self._staging_sizes = [
            ledger.charge(max(layer.group.nbytes for layer in self.host_experts[first::STAGING_BUFFERS]))
            for first in range(min(STAGING_BUFFERS, len(self.host_experts)))
        ]

    @cached_property
    def samples(self) -> bool:
        """Whether this device has the output head, and so samples the tokens."""
        return self._partition.site_holding(Shape(1, 1), self.model.sampled_tokens) == self._site

    def scratch_bytes(self, shape: Shape) -> int:
        """Return the size of the scratch lease that a step of this shape needs on this device, with kernel workspace.

        It also covers the program that runs after the step, such as to write the state of accepted draft tokens.
        """
        if shape not in self._scratch_sizes:
            segments = (*self._partition.segments(shape), *self._partition.segments(shape, followup=True))
            programs = (each.program for each in segments if each.site == self._site)
            sizes = (program.scratch_bytes + self.footprint.workspace_bytes(program) for program in programs)
            self._scratch_sizes[shape] = self.ledger.charge(max(sizes, default=1))
        return self._scratch_sizes[shape]

    def tape_bytes(self, shape: Shape) -> int:
        """Return how much of a step's scratch is the tape: the values kept for rolling back rejected draft tokens."""
        if shape not in self._tape_sizes:
            tape = self._partition.model.op_list(shape).carried if shape.purpose is Purpose.VERIFY else ()
            here = (rows for rows in tape if self._partition.site_holding(shape, rows) == self._site)
            self._tape_sizes[shape] = sum(map(shape.nbytes, here))
        return self._tape_sizes[shape]

    def staging_bytes(self, shapes: Iterable[Shape]) -> int:
        """Return the size of the staging buffers, which a step needs beside its scratch if any shape is streamed."""
        return sum(self._staging_sizes) if self._staging_sizes and any(each.is_streamed for each in shapes) else 0

    def staging_for(self, layer: HostExperts) -> Lease:
        return self.staging[self.host_experts.index(layer) % STAGING_BUFFERS]

    def costliest(self, shapes: Iterable[Shape]) -> Shape:
        """Return the shape that needs the most scratch."""
        return max(sorted(shapes), key=self.scratch_bytes)

    def cost(self, sequences: int, pages: PageCounts, shape: Shape | None, with_draft: bool = False) -> dict[Item, int]:
        """Return the bytes, by category, that the device holds during a step of `shape`: weights, state and buffers.

        `pages` is the total for all `sequences`. With no shape, scratch counts as 0. A draft model's weights that run
        on every token of the target always count, and `with_draft` adds the rest of them. `staging_bytes` is not
        included.
        """
        has_draft = self._context_bytes or self.draft_bytes
        draft_bytes = self.draft_bytes if with_draft else 0
        return {
            Item.TARGET: self.weight_bytes,
            **({Item.DRAFT: self._context_bytes + draft_bytes} if has_draft else {}),
            **self.page_pools.items_for(pages),
            **({Item.RECURRENT: sequences * self.recurrent_bytes} if self.recurrent_bytes else {}),
            Item.SCRATCH: self.scratch_bytes(shape) if shape else 0,
            **self.fixed_sizes,
        }

    def shortfall(self, sequences: int, pages: PageCounts, shape: Shape, with_draft: bool = False) -> Shortfall | None:
        """Return a Shortfall if a step of `shape` with this many sequences and KV pages exceeds the budget, or None.

        `with_draft` counts the draft model as unparked. Current leases are ignored, because everything else can be
        parked or evicted.
        """
        return self.ledger.shortfall(self.cost(sequences, pages, shape, with_draft))

    def room_for_pages_bytes(self, shapes: Iterable[Shape], with_draft: bool = False) -> int:
        """Return the bytes of the budget left for KV pages when one sequence runs alone. It may be negative.

        Room is kept for the scratch of a step of any of `shapes`. `with_draft` counts the draft model as unparked.
        """
        return self.ledger.budget_bytes - sum(self.cost(1, {}, self.costliest(shapes), with_draft).values())

    def itemised(self, items: Mapping[Item, int], rollback_bytes: int = 0) -> dict[str, int]:
        """Break `items` down for display, as a mapping from name to bytes.

        The weights' padding is listed as `rounding`, so that `target` matches the size of the model's tensors. The tape
        is split from the scratch as `rollback`. What streaming adds to the scratch, for the experts' activations, comes
        and goes with the staging buffers, and is listed with them.
        """
        leased = (self.shard.weight_groups[index] for index in self.weights)
        is_whole = items.get(Item.TARGET, 0) == self.weight_bytes
        tensor_bytes = self.tensor_bytes if is_whole else sum(g.tensor_bytes for g in leased if not g.role.is_draft)
        rounding_bytes = items.get(Item.TARGET, 0) - tensor_bytes
        apart = {Item.TARGET: rounding_bytes, Item.SCRATCH: rollback_bytes + self._streaming_scratch_bytes}
        named = {item.value: items.get(item, 0) - apart.get(item, 0) for item in Item}
        named[Item.STAGING.value] += self._streaming_scratch_bytes
        named |= {"rollback": rollback_bytes, "rounding": rounding_bytes}
        return {name: nbytes for name, nbytes in named.items() if nbytes}

    def lease_fixed(self) -> None:
        """Lease the buffers that the device needs for as long as it is open, unless they are leased already."""
        for item, nbytes in self.fixed_sizes.items():
            if item not in self.fixed_leases:
                [self.fixed_leases[item]] = self.ledger.take(item, [nbytes])

    def share_fixed(self, other: "MemoryPool") -> None:
        """Use one set of leases with the pool `other` for the buffers that the device needs for as long as it is open.

        Each buffer's size becomes the larger of the two pools' sizes. Nothing is leased here.
        """
        for item, nbytes in self.fixed_sizes.items():
            other.fixed_sizes[item] = max(other.fixed_sizes[item], nbytes)
        self.fixed_leases, self.fixed_sizes = other.fixed_leases, other.fixed_sizes

    def release_fixed(self) -> None:
        while self.fixed_leases:
            self.ledger.release(self.fixed_leases.popitem()[1])

    def lease_weights(self) -> None:
        """Lease the model's weights on this device, skipping any that are leased already. It does not load them.

        Of a draft model, it leases only the weights that run on every token of the target.
        """
        self._lease_groups(self.weights_item, lambda role: not role.is_draft)
        self._lease_groups(Item.DRAFT, lambda role: role is Role.DRAFT_CONTEXT)

    def release_weights(self) -> None:
        self.expert_cache.clear()
        self._release_groups(lambda role: True)

    def park_layers(self, nbytes: int) -> int:
        """Release weight leases until `nbytes` are freed or none is left, and return how many were released.

        Layers go first, starting from the last, and then the weights outside any layer, such as the embedding.
        """
        if nbytes > 0:
            self.expert_cache.clear()
        groups = self.shard.weight_groups
        order = sorted(self.weights, key=lambda index: (groups[index].layer is None, -index))
        parked = 0
        while nbytes > 0 and parked < len(order):
            nbytes -= self.weights[order[parked]].nbytes
            parked += 1
        self._release_indices(order[:parked])
        return parked

    def release_unloaded(self) -> int:
        """Release the weight groups that are leased but not yet loaded, and return how many there were."""
        self._release_indices(indices := list(self.unloaded))
        return len(indices)

    def unpark_draft(self) -> None:
        self._lease_groups(Item.DRAFT, lambda role: role is Role.DRAFT)

    def park_draft(self) -> None:
        self._release_groups(lambda role: role is Role.DRAFT)

    def grow(self, holding: Holding, pages: PageCounts) -> None:
        """Extend a sequence's holding to `pages` KV pages of each kind, and lease its recurrent state if it has none.

        Either is skipped if no layer on this device keeps that kind of state.
        """
        if self.recurrent_bytes and holding.recurrent is None:
            [holding.recurrent] = self.ledger.take(self.recurrent_item, [self.recurrent_bytes])
        for kind, count in pages.items():
            if (pool := self.page_pools[kind]).page_bytes:
                held = holding.windows.setdefault(kind, Window()).pages if kind.window_tokens else holding.pages
                if count > len(held):
                    held += pool.take(count - len(held))

    def shrink_windows(self, holding: Holding, pages: PageCounts) -> None:
        """Release the last pages of each of a sequence's windows, so that it holds no more than `pages` of that kind.

        No step may be in flight, because compaction may move other pages.
        """
        for kind, window in holding.windows.items():
            spare, window.pages = window.pages[pages[kind] :], window.pages[: pages[kind]]
            self.page_pools[kind].release(spare)

    def release(self, holdings: Iterable[Holding]) -> None:
        """Release the KV pages and recurrent state of these sequences, whose holdings must not be used again.

        No step may be in flight, because compaction may move other pages.
        """
        pages: dict[PagePool, list[Page]] = {pool: [] for pool in self.page_pools.values()}
        for holding in holdings:
            pages[self.pages] += holding.pages
            for kind, window in holding.windows.items():
                pages[self.page_pools[kind]] += window.pages
            if holding.recurrent is not None:
                self.ledger.release(holding.recurrent)
        for pool, released in pages.items():
            pool.release(released)  # In one call, so that compaction never moves a page that is about to be released.

    def lease_scratch(self, *shapes: Shape) -> None:
        """Hold a scratch lease of exactly the size that the largest of `shapes` needs, and any staging buffers.

        A lease of that size is kept, so a run of similar steps allocates only once. Any other is released first.
        """
        self.shed_scratch(*shapes)
        if self.scratch is None:
            [self.scratch] = self.ledger.take(self.scratch_item, [max(map(self.scratch_bytes, shapes))])
        if self.staging_bytes(shapes):
            self.staging = self.staging or self.ledger.take(Item.STAGING, self._staging_sizes)
            unstreamed_bytes = max(self.scratch_bytes(shape._replace(is_streamed=False)) for shape in shapes)
            self._streaming_scratch_bytes = max(self.scratch.nbytes - unstreamed_bytes, 0)
        self.rollback_bytes = max(map(self.tape_bytes, shapes))

    def shed_scratch(self, *shapes: Shape) -> None:
        """Release the scratch lease, unless it is exactly the size that the largest of `shapes` needs.

        The staging buffers are released too, unless one of `shapes` is streamed.
        """
        if self.scratch and self.scratch.nbytes != max(map(self.scratch_bytes, shapes), default=0):
            self.ledger.release(self.scratch)
            self.scratch, self.rollback_bytes, self._streaming_scratch_bytes = None, 0, 0
        while self.staging and not self.staging_bytes(shapes):
            self.ledger.release(self.staging.pop())
            self._streaming_scratch_bytes = 0

    def release_scratch(self) -> None:
        self.shed_scratch()

    def _lease_groups(self, item: Item, chosen: Callable[[Role], bool]) -> None:
        groups = {index: group for index, group in self.shard.weight_groups.items() if chosen(group.role)}
        if groups := {index: group for index, group in groups.items() if index not in self.weights}:
            leases = self.ledger.take(item, [group.nbytes for group in groups.values()])
            self.weights.update(zip(groups, leases, strict=True))
            self.unloaded += groups

    def _release_groups(self, chosen: Callable[[Role], bool]) -> None:
        self._release_indices([index for index in self.weights if chosen(self.shard.weight_groups[index].role)])

    def _release_indices(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.ledger.release(self.weights.pop(index))
        self.unloaded = [index for index in self.unloaded if index in self.weights]
