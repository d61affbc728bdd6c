"""DDTree: of all the lines that proposals allow, the prefixes that are likeliest to be accepted."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Self

from engine.scheduling.job import Job
from engine.speculation.proposal import Proposal

ROOT = -1


class Node(NamedTuple):
    job: Job
    token: int
    parent: int  # Its place in the ranking, or ROOT.
    chance: float  # That it and all its ancestors are accepted.


def ranked_nodes(proposals: Sequence[Proposal], widths: Mapping[Job, int], total: int) -> list[Node]:
    """Best first, so each comes after its parent and any beginning of the list is a tree for each job."""
    heap: list[tuple[float, int, Proposal, Node, int, bool]] = []
    arrivals = count()

    def offer(proposal: Proposal, depth: int, parent: int, chance: float) -> None:
        for rank, (token, score) in enumerate(proposal.levels[depth] if depth < len(proposal.levels) else ()):
            node = Node(proposal.job, token, parent, chance * proposal.acceptance.chance(score))
            heappush(heap, (-node.chance, next(arrivals), proposal, node, depth, proposal.branches or rank == 0))

    for proposal in proposals:
        offer(proposal, 0, ROOT, 1.0)
    nodes: list[Node] = []
    taken = Counter[Job]()
    while heap and len(nodes) < total:
        _, _, proposal, node, depth, has_children = heappop(heap)
        if taken[node.job] < widths[node.job]:
            taken[node.job] += 1
            if has_children:
                offer(proposal, depth + 1, len(nodes), node.chance)
            nodes.append(node)
    return nodes


class Tree(NamedTuple):
    """A job's rows: its last known token, and the guesses that hang from it."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def of(cls, job: Job, nodes: Sequence[Node]) -> Self:
        """Depth first, so that the likeliest line is stored where it will stay."""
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

    def accepted(self, picks: Sequence[int]) -> list[int]:
        """The line along which each row holds what the target picked at the row before."""
        line = [0]
        for row, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if parent == line[-1] and token == picks[parent]:
                line.append(row)
        return line
