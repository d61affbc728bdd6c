"""Splits a model across devices: the weights and state that each holds, and the program segments that each runs.

A site is the index of a device. All sites use the same scratch offsets, so a value that crosses between sites is copied
to the same offset, where nothing else is live.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple, cast

from engine.models.host_experts import (
    LAYER_OPS,
    MAX_CACHEABLE_EXPERTS,
    MAX_CACHED_ROWS,
    ExpertOptions,
    HostExperts,
    find_host_experts,
)
from engine.models.layout import WeightGroup
from engine.models.model import Model
from engine.models.page_layout import PageLayout
from engine.programs.deepseek_ops import Concatenate
from engine.programs.kv_config import KVConfig
from engine.programs.operands import Paged, PagedKV, PageKind, Recurrent, Rows, State, Weight
from engine.programs.ops import Dispatch, ExpertProduct, Mix, Op, Select, scratch_of
from engine.programs.program import OpList, Program, Purpose, Shape

MAIN = 0  # The main device's site. A site indexes a model's shards, pools and devices.


@dataclass
class Shard:
    """One device's part of a model: its weights, its layers' KV and recurrent state, and the bytes that state takes."""

    weight_groups: dict[int, WeightGroup] = field(default_factory=dict)  # Keyed by their index in the model.
    states: list[State] = field(default_factory=list)
    page_bytes: dict[PageKind, int] = field(default_factory=dict)  # For each of the model's kinds, even if it is 0.
    recurrent_bytes: int = 0
    op_count: int = 0

    def page_bytes_with(self, kv_config: KVConfig) -> dict[PageKind, int] | None:
        """Return the size of each kind of page that this device would have with the types and tail of `kv_config`.

        The result is None if a type is quantised and a layer's head size is not a multiple of 32.
        """
        layers = [state for state in self.states if isinstance(state, PagedKV)]
        if not layers:
            return self.page_bytes
        if not all(kv_config.supports(kv.head_dim) for kv in layers):
            return None
        pages = PageLayout.empty(kv_config.page_tokens)
        for kv in (each for each in layers if not each.kind.sink_pages):  # A tail comes with its layer.
            own = replace(kv_config, window_tokens=kv.kv_config.window_tokens)
            pages.kv(kv.heads, kv.head_dim, own, frees_pages=kv.kind.window_tokens > 0, is_draft=kv.is_draft)
        # If every layer here has a window, the first kind keeps what little it has.
        pages.page_bytes[pages.unwindowed] = pages.page_bytes[pages.unwindowed] or next(iter(self.page_bytes.values()))
        return pages.page_bytes


class Segment(NamedTuple):
    """A run of consecutive operations on one site, with the scratch that must first be copied from other sites."""

    site: int
    program: Program
    imports: Mapping[Rows, int]  # Each piece of scratch to copy in, and the site to copy it from.
    streamed: HostExperts | None = None  # The experts that it reads from a staging buffer.
    misses: HostExperts | None = None  # The layer, if it is the host's run of the experts that a card has not cached.


class _ExpertMode(Enum):
    """Where a step computes the host's experts."""

    HOST = auto()
    STREAMED = auto()
    CACHED = auto()


@dataclass
class _SegmentPlan:
    """A run of consecutive operations on one site, with the scratch that it uses and copies in, at any step size."""

    site: int
    streamed: HostExperts | None = None
    misses: HostExperts | None = None
    ops: list[Op] = field(default_factory=list)
    imports: dict[Rows, int] = field(default_factory=dict)
    scratch: set[Rows] = field(default_factory=set)


class _Plan(NamedTuple):
    """A step's operations, split into runs by site, and the site that ends up with each piece of scratch.

    It has no scratch offsets, so it holds for every size of step.
    """

    stages: Sequence[Sequence[_SegmentPlan]]  # The main operations' segments, then the followup's.
    holding_sites: Mapping[Rows, int]  # The site that last writes each piece of scratch, or else first reads it.
    temporaries: Collection[Rows]


class Partition:
    """A model's weights, state and operations, divided among devices. `site_of` gives each group of weights a site."""

    def __init__(
        self,
        model: Model,
        site_of: Callable[[WeightGroup], int] = lambda group: MAIN,
        expert_options: ExpertOptions | None = None,
    ) -> None:
        """Without `expert_options`, experts always run on the site that holds them."""
        self.model = model
        self._site_of_group = [site_of(group) for group in model.weight_groups]
        self.shards = [Shard() for _ in range(max(self._site_of_group) + 1)]
        for index, (group, site) in enumerate(zip(model.weight_groups, self._site_of_group, strict=True)):
            self.shards[site].weight_groups[index] = group

        self._site_of_state: dict[State, int] = {}
        for op_list in model.op_lists.values():
            sites = list(self._sites_of(op_list.ops))
            for site, shard in enumerate(self.shards):
                shard.op_count = max(shard.op_count, sites.count(site))
            # This assigns a site to any state that only the followup uses.
            list(self._sites_of(op_list.followup))
        self.host_experts: list[HostExperts] = []
        self.min_streamed_rows, self.caches_experts = 0, False  # With 0, no step streams them.
        if expert_options:
            self._share_experts(expert_options)
        self._moved: dict[State, State] = {}
        for kind, total_bytes in model.page_bytes.items():
            paged = [state for state in self._site_of_state if isinstance(state, Paged) and state.kind == kind]
            for shard, nbytes in zip(self.shards, self._pack(paged, total_bytes), strict=True):
                shard.page_bytes[kind] = nbytes
        for state, moved in self._moved.items():
            if isinstance(moved, PagedKV) and moved.tail:
                self._moved[state] = replace(moved, tail=cast(PagedKV, self._moved[moved.tail]))
        recurrent = [state for state in self._site_of_state if isinstance(state, Recurrent)]
        for shard, nbytes in zip(self.shards, self._pack(recurrent, model.recurrent_bytes), strict=True):
            shard.recurrent_bytes = nbytes
        self._plans = cache(self._make_plan)
        self._segments = cache(self._make_segments)

    def segments(self, shape: Shape, *, followup: bool = False) -> list[Segment]:
        """Return a step's operations at this shape, in order, split into runs that each stay on one site.

        With `followup`, they are instead those that run after the host has read the step's results, such as the writing
        of accepted draft tokens' state.
        """
        main_segments, followup_segments = self._segments(shape)
        return followup_segments if followup else main_segments

    def site_holding(self, shape: Shape, rows: Rows) -> int:
        """Return the site that holds the final value of the activation tensor `rows` after a step of this shape."""
        return self._plan_for(shape).holding_sites[rows]

    def uses_expert_cache(self, shape: Shape) -> bool:
        is_small = shape.rows <= MAX_CACHED_ROWS and not shape.is_streamed
        return self.caches_experts and is_small and shape.purpose is not Purpose.DRAFT

    def _share_experts(self, options: ExpertOptions) -> None:
        """Find the host's experts that a card can compute too, and decide in which steps it does."""
        ops, groups = self.model.ops, self.model.weight_groups
        layers = find_host_experts(ops, list(self._sites_of(ops)), groups, options.host)
        min_rows = max((layer.min_streamed_rows for layer in layers), default=0)
        self.min_streamed_rows = min_rows if min_rows <= options.max_streamed_rows else 0
        self.caches_experts = options.caches and 0 < sum(layer.count for layer in layers) <= MAX_CACHEABLE_EXPERTS
        self.host_experts = layers if self.min_streamed_rows or self.caches_experts else []
        for layer in self.host_experts:
            self.shards[layer.card].op_count += LAYER_OPS

    def _plan_for(self, shape: Shape) -> _Plan:
        mode = _ExpertMode.CACHED if self.uses_expert_cache(shape) else _ExpertMode.HOST
        return self._plans(self.model.op_list(shape), _ExpertMode.STREAMED if shape.is_streamed else mode)

    def _sites_of(self, ops: Sequence[Op], first_site: int = MAIN) -> Iterator[int]:
        """Yield each operation's site, and assign each layer's KV or recurrent state to the site that first uses it.

        An operation runs where its state is, or else where its weights are. One with neither stays on the previous
        operation's site, except that Dispatch and Concatenate run with the next one, as their outputs are the larger.
        After a Mix the step returns to the router's site, so that where experts run decides nothing else.
        """
        site = routing_site = first_site
        for index, op in enumerate(ops):
            routing_site = site if isinstance(op, Dispatch) else routing_site
            operands = vars(ops[index + 1] if isinstance(op, Dispatch | Concatenate) else op).values()
            site = next((self._site_of_group[each.group] for each in operands if isinstance(each, Weight)), site)
            for state in (each for each in operands if isinstance(each, State)):
                site = self._site_of_state.setdefault(state, site)
            yield site
            site = routing_site if isinstance(op, Mix) else site

    def _pack(self, states: Sequence[State], total_bytes: int) -> list[int]:
        """Divide among the sites the layers' states that fill one kind of page, or a sequence's recurrent state.

        Each state gets a new offset, packed with the others of its site, and joins that site's Shard. Return each
        site's share of `total_bytes`.
        """
        states, used_bytes = sorted(states, key=lambda state: state.offset), [0] * len(self.shards)
        for state, (start, end) in zip(states, pairwise([*(each.offset for each in states), total_bytes]), strict=True):
            site = self._site_of_state[state]
            self._moved[state] = replace(state, offset=used_bytes[site])
            self.shards[site].states.append(self._moved[state])
            used_bytes[site] += end - start
        used_bytes[MAIN] += total_bytes - sum(used_bytes)
        return used_bytes

    def _make_segments(self, shape: Shape) -> list[list[Segment]]:
        """Return two lists of programs for this shape, each program a run of consecutive operations on one site.

        The first list is the step itself, and the second is what runs after the host has read the step's results.
        """
        offsets, (stages, _, temporaries) = self.model.program(shape).offsets, self._plan_for(shape)
        scratch_bytes = [0] * len(self.shards)
        for segment in chain(*stages):
            ends = (offsets[rows] + shape.nbytes(rows) for rows in segment.scratch)
            scratch_bytes[segment.site] = max(scratch_bytes[segment.site], *ends)

        def segments(stage_plan: Sequence[_SegmentPlan]) -> Iterator[Segment]:
            begun = set()
            for each in stage_plan:
                program = Program(shape, each.ops, offsets, scratch_bytes[each.site], each.site in begun, temporaries)
                yield Segment(each.site, program, each.imports, each.streamed, each.misses)
                begun.add(each.site)

        return [list(segments(stage_plan)) for stage_plan in stages]

    def _make_plan(self, op_list: OpList, mode: _ExpertMode) -> _Plan:
        """Split the operations into runs, and find the scratch that each run must copy in."""
        main, followup = self._runs_of(op_list.ops, mode), op_list.followup
        # A followup's Select picks from all the step's rows, and a copy to another site has only the followup's.
        first_site = main[-1].site if followup and isinstance(followup[0], Select) else MAIN
        stages = [main, self._runs_of(followup, mode, first_site)]
        holding_sites: dict[Rows, int] = {}
        current_at: dict[Rows, set[int]] = {}
        for segment in chain(*stages):
            # Of what the host writes for the cache's misses, only the last is shared. The card has its own of the rest.
            site, private = segment.site, _written_by(segment.ops[:-1]) if segment.misses else ()
            for op in segment.ops:
                segment.scratch.update(scratch_of(op))
                for rows in (rows for rows in scratch_of(op) if rows not in private):
                    if site not in current_at.setdefault(rows, {holding_sites.setdefault(rows, site)}):
                        segment.imports[rows] = holding_sites[rows]
                        current_at[rows].add(site)
                if isinstance(op.out, Rows) and op.out not in private:
                    holding_sites[op.out], current_at[op.out] = site, {site}
        uses = Counter(rows for segment in chain(*stages) for rows in segment.scratch)
        return _Plan(stages, holding_sites, frozenset(rows for rows in op_list.temporaries if uses[rows] == 1))

    def _runs_of(self, ops: Sequence[Op], mode: _ExpertMode, first_site: int = MAIN) -> list[_SegmentPlan]:
        """Split operations wherever the site changes, and before each layer's streamed experts, to wait for them."""
        runs: list[_SegmentPlan] = []
        layers = {} if mode is _ExpertMode.HOST else {layer.group.index: layer for layer in self.host_experts}

        def extend(site: int, more: Sequence[Op]) -> None:
            if not runs or runs[-1].site != site:
                runs.append(_SegmentPlan(site))
            runs[-1].ops += more

        sites, index = list(self._sites_of(ops, first_site)), 0
        while index < len(ops):
            product = ops[index + 1] if isinstance(ops[index], Dispatch) else None
            if not (layer := isinstance(product, ExpertProduct) and layers.get(product.weight.group)):
                extend(sites[index], [_with_state(ops[index], self._moved)])
            elif mode is _ExpertMode.STREAMED:
                routing = runs[-1].ops.pop()  # It stays beside Dispatch, so that the start-up check tries them fused.
                runs.append(_SegmentPlan(layer.card, streamed=layer, ops=[routing, *ops[index : index + LAYER_OPS]]))
            else:
                before, misses, after = layer.with_cache(ops[index : index + LAYER_OPS])
                extend(layer.card, before)
                runs.append(_SegmentPlan(layer.host, misses=layer, ops=misses))
                extend(layer.card, after)
            index += LAYER_OPS if layer else 1
        return runs


def _written_by(ops: Sequence[Op]) -> set[object]:
    return {op.out for op in ops} | {op.plan for op in ops if isinstance(op, Dispatch)}


def _with_state(op: Op, moved: dict[State, State]) -> Op:
    """Return the operation with each KV or recurrent state operand replaced by what `moved` maps it to."""
    changes = {name: moved[state] for name, state in vars(op).items() if isinstance(state, State)}
    return replace(op, **changes) if changes else op  # type: ignore[arg-type]
