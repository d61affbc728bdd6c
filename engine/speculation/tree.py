"""Builds draft trees as DDTree does: from all the proposed paths, it takes the prefixes likeliest to be accepted."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count, repeat
from typing import NamedTuple, Self

from engine.backends.batch import from_columns
from engine.scheduling.job import Job
from engine.speculation.proposal import Path, Proposal

ROOT = -1


class Node(NamedTuple):
    """One draft token in a list of all jobs' draft tokens that has the likeliest first.

    `parent` is an index into that list, or ROOT. `chance` is that of the token and all its ancestors being accepted.
    """

    job: Job
    token: int
    parent: int
    chance: float


def ranked_nodes(proposals: Sequence[Proposal], widths: Mapping[Job, int], total: int) -> Iterator[Node]:
    """Yield up to `total` draft tokens, the likeliest first, with at most `widths[job]` for each job.

    A node always comes after its parent, so any first few form a tree for each job. A token that several proposers
    offer after the same path is one node.
    """
    if len(proposals) == 1 and (chain := (only := proposals[0]).chain) and not only.levels:
        parents = range(ROOT, min(widths[only.job], total) - 1)
        return from_columns(Node, repeat(only.job), chain.tokens, parents, only.chain_chances(chain))
    return _best_first(proposals, widths, total)


def _best_first(proposals: Sequence[Proposal], widths: Mapping[Job, int], total: int) -> Iterator[Node]:
    heap: list[tuple[float, int, Proposal, Path, int]] = []
    arrivals = count()

    def offer(proposal: Proposal, path: Path, parent: int, path_chance: float) -> None:
        for token, chance in proposal.chances(path).items():
            heappush(heap, (-path_chance * chance, next(arrivals), proposal, (*path, token), parent))

    for proposal in proposals:
        offer(proposal, (), ROOT, 1.0)
    taken, place = Counter[Job](), 0
    while heap and place < total:
        negated, _, proposal, path, parent = heappop(heap)
        if taken[proposal.job] < widths[proposal.job]:
            taken[proposal.job] += 1
            yield Node(proposal.job, path[-1], parent, -negated)
            offer(proposal, path, place, -negated)
            place += 1


def accepted_count(nodes: Sequence[Node], job: Job, tokens: Sequence[int]) -> int:
    """Return how many draft tokens the job would have had accepted from `nodes`, given the target's `tokens`."""
    parent, depth = ROOT, 0
    for place, node in enumerate(nodes):
        if node.job is job and node.parent == parent and depth < len(tokens) and node.token == tokens[depth]:
            parent, depth = place, depth + 1
    return depth


class Tree(NamedTuple):
    """One job's rows in a verifying step: its last known token, and the draft tokens that descend from it."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def of(cls, job: Job, nodes: Sequence[Node]) -> Self:
        """Return the tree of the job's last token, as row 0, and those of `nodes` that are the job's.

        Rows are in depth-first order, so that the likeliest path's KV is written where it will stay if accepted.
        """
        if nodes and nodes[0].job is job and [node.parent for node in nodes] == [*range(ROOT, len(nodes) - 1)]:
            return cls([job.last_token, *[node.token for node in nodes]], [*range(ROOT, len(nodes))])  # One chain.
        children = defaultdict(list)
        for place, node in enumerate(nodes):
            if node.job is job:
                children[node.parent].append(place)
        tree = cls([job.last_token], [ROOT])
        pending = [(place, 0) for place in reversed(children[ROOT])]
        while pending:
            place, parent = pending.pop()
            pending += ((child, len(tree.tokens)) for child in reversed(children[place]))
            tree.tokens.append(nodes[place].token)
            tree.parents.append(parent)
        return tree

    def accepted(self, sampled: Sequence[int]) -> list[int]:
        """Return the accepted path: row 0, and then each row whose token is what the target sampled at its parent."""
        path = [0]
        for row, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if parent == path[-1] and token == sampled[parent]:
                path.append(row)
        return path
