"""Reads the result of DFlash 2's selector, in which a position's candidates depend on the token before them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.speculation.proposal import Candidate, Proposal

MIN_SCORE = 1e-4  # A token that is less likely than this is never worth verifying.


class PairScores:
    """A block's candidates for each position, with their probabilities after each candidate of the one before."""

    def __init__(self, pairs: NDArray[Any], count: int) -> None:
        """`pairs` is the result of ScorePairs for the block's positions, each of which has `count` candidates."""
        pairs = pairs.reshape(-1, count, count)
        self._tokens: list[list[int]] = pairs["token"][:, 0].tolist()
        self._probabilities = pairs["probability"]

    def fill(self, proposal: Proposal) -> None:
        """Give a proposal the levels of the greedy walk through the block, and the candidates after any other token."""
        proposal.after = self.after
        for depth in range(len(self._tokens)):
            if not (level := self.after(depth, proposal.last_token)):
                return
            proposal.levels.append(level)

    def after(self, depth: int, token: int) -> list[Candidate]:
        """Return the candidates at `depth` if `token` comes before them, best first. If the logits are NaN, none.

        At depth 0 they follow the job's last token. After a token that the draft did not offer, such as one from the
        lookup, their probabilities are the mean of those after the tokens that it did.
        """
        before, scores = self._tokens[depth - 1] if depth else [token], self._probabilities[depth]
        row = scores[before.index(token)] if token in before else np.mean(scores, axis=0)
        likely = (
            Candidate(*each) for each in zip(self._tokens[depth], row.tolist(), strict=True) if each[1] > MIN_SCORE
        )
        return sorted(likely, key=lambda candidate: -candidate.score)
