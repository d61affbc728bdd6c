"""What the sampler asks of anything that limits an answer's tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]  # Token t is allowed if bit t % 32 of word t // 32 is set.


class Constraint(Protocol):
    def mask(self, output: Sequence[int], drafted: Sequence[int]) -> Mask | None:
        """What may follow an answer so far and these guesses after it. None allows every token."""
