"""A model divided between its main device and the host: what each holds, and the segments that each runs.

Both lay their scratch out alike, so a value that crosses is copied to the same offset, where nothing else is live.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

from engine.models.model import Model
from engine.models.parts import WeightGroup
from engine.programs.caching import Caching
from engine.programs.operands import PagedKV, Recurrent, Rows, Weight
from engine.programs.ops import Dispatch, Op, scratch_of
from engine.programs.program import Program, Shape

MAIN, HOST = 0, 1  # The sites. They index a model's portions, and the pools and devices that go with them.

State = PagedKV | Recurrent


@dataclass
class Portion:
    weight_groups: dict[int, WeightGroup] = field(default_factory=dict)  # By their index in the model.
    states: list[State] = field(default_factory=list)
    page_bytes: int = 0
    recurrent_bytes: int = 0
    op_count: int = 0

    def page_bytes_with(self, caching: Caching) -> int | None:
        """What a page would cost with other types, or None if the heads cannot take them."""
        layers = [state for state in self.states if isinstance(state, PagedKV)]
        if not all(caching.takes(kv.head_dim) for kv in layers):
            return None
        return sum(replace(kv, caching=caching).nbytes for kv in layers)


class Segment(NamedTuple):
    site: int
    program: Program
    imports: Sequence[Rows]  # To be copied from the other site first.


class _Cut(NamedTuple):
    """What a segment is at every shape."""

    site: int
    ops: Sequence[Op]
    imports: Sequence[Rows]
    scratch: Collection[Rows]


class Division:
    def __init__(self, model: Model, on_host: Callable[[WeightGroup], bool] = lambda group: False) -> None:
        self.model = model
        site_of_group = [HOST if on_host(group) else MAIN for group in model.weight_groups]
        self.portions = [Portion() for _ in range(max(site_of_group) + 1)]
        for index, (group, site) in enumerate(zip(model.weight_groups, site_of_group, strict=True)):
            self.portions[site].weight_groups[index] = group

        self._sites = list(_sites_of(model.ops, site_of_group))
        for site, portion in enumerate(self.portions):
            portion.op_count = self._sites.count(site)
        moved = self._divide_state(PagedKV, "page_bytes") | self._divide_state(Recurrent, "recurrent_bytes")
        self._ops = [_with_state(op, moved) for op in model.ops]
        self._cuts = cache(self._cut)
        self._segments: dict[Shape, list[Segment]] = {}

    def segments(self, shape: Shape) -> list[Segment]:
        if shape not in self._segments:
            self._segments[shape] = list(self._divide(self.model.program(shape)))
        return self._segments[shape]

    def _divide_state(self, kind: type[State], size: str) -> dict[State, State]:
        """Close up each site's share of a page or a recurrent state. Returns what each layer's part has become."""
        site_of = {
            state: site
            for op, site in zip(self.model.ops, self._sites, strict=True)
            for state in vars(op).values()
            if isinstance(state, kind)
        }
        states, total_bytes = sorted(site_of, key=lambda state: state.offset), getattr(self.model, size)
        moved, used_bytes = {}, [0, 0]
        for state, (start, end) in zip(states, pairwise([*(each.offset for each in states), total_bytes]), strict=True):
            site = site_of[state]
            moved[state] = replace(state, offset=used_bytes[site])
            self.portions[site].states.append(moved[state])
            used_bytes[site] += end - start
        for portion, nbytes in zip(self.portions, (total_bytes - used_bytes[HOST], used_bytes[HOST]), strict=False):
            setattr(portion, size, nbytes)
        return moved

    def _divide(self, whole: Program) -> Iterator[Segment]:
        cuts, scratch_bytes = self._cuts(len(whole.ops)), [0, 0]
        for cut in cuts:
            ends = (whole.offsets[rows] + whole.shape.nbytes(rows) for rows in cut.scratch)
            scratch_bytes[cut.site] = max(scratch_bytes[cut.site], *ends)
        for index, cut in enumerate(cuts):  # The two sites take turns.
            program = Program(whole.shape, cut.ops, whole.offsets, scratch_bytes[cut.site], resumes=index >= 2)
            yield Segment(cut.site, program, cut.imports)

    def _cut(self, op_count: int) -> list[_Cut]:
        cuts = []
        current_at: dict[Rows, set[int]] = {}
        for site, run in groupby(range(op_count), key=self._sites.__getitem__):
            ops, imports, scratch = [self._ops[index] for index in run], [], set()
            for op in ops:
                for rows in scratch_of(op):
                    scratch.add(rows)
                    if site not in current_at.setdefault(rows, {site}):
                        imports.append(rows)
                        current_at[rows].add(site)
                if isinstance(op.out, Rows):
                    current_at[op.out] = {site}
            cuts.append(_Cut(site, ops, imports, scratch))
        return cuts


def _sites_of(ops: Sequence[Op], site_of_group: Sequence[int]) -> Iterator[int]:
    """An operation runs where its weights are. One with none stays with the last, but Dispatch joins its experts."""
    site = MAIN
    for index, op in enumerate(ops):
        for operand in vars(ops[index + isinstance(op, Dispatch)]).values():
            if isinstance(operand, Weight):
                site = site_of_group[operand.group]
        yield site


def _with_state(op: Op, moved: dict[State, State]) -> Op:
    changes = {name: moved[state] for name, state in vars(op).items() if isinstance(state, State)}
    return replace(op, **changes) if changes else op  # type: ignore[arg-type]
