"""Chooses the part of a large vocabulary for which a draft's output head computes logits.

The head is often most of a draft's weights, and most of its rows are for tokens that the answer will never use. A
tokenizer numbers its tokens roughly by how common they were, and keeps those of one script together. So the likely
tokens are the lowest ids, the special tokens, the recent tokens, and the regions of ids in which the text has lately
been. The last is what lets a Chinese or German answer use tokens that it has not used yet.

Tokens are chosen by the panel, which is 32 neighbouring rows of the head, because kernels read those together. Leaving
a token out changes no answer, since the target still samples from all of them.
"""

from collections.abc import Sequence

import numpy as np

from engine.files import ModelFile
from engine.models.drafts.base import COMMON_TOKENS
from engine.programs.operands import PANEL_ROWS
from engine.protocol.constraint import Mask
from engine.text.vocabulary import Kind
from engine.units import ceil_div

CONTEXT_TOKENS = 2048  # The panels of this many of the latest tokens are read.
REGION_TOKENS = 8192
REGION_CONTEXT_TOKENS = 512  # This many of the latest tokens decide which regions are read.
# A region is read if it has this share of the distinct tokens that it would have if all ids were equally likely.
MIN_REGION_DENSITY = 1 / 4
WHOLE_PANEL = 0xFFFF_FFFF  # A word of a mask covers one panel.


class LikelyTokens:
    """Builds masks for a head of `size` tokens. The target's `file` says which tokens are special."""

    def __init__(self, size: int, file: ModelFile) -> None:
        self._size, self._always = size, np.zeros(ceil_div(size, PANEL_ROWS), np.uint32)
        self._always[: COMMON_TOKENS // PANEL_ROWS] = WHOLE_PANEL
        if (kinds := file.integers("tokenizer.ggml.token_type", default=None)) is not None:
            special = np.flatnonzero(np.isin(kinds[:size], (Kind.CONTROL, Kind.USER_DEFINED)))
            self._always[special // PANEL_ROWS] = WHOLE_PANEL

    def after(self, context: Sequence[int]) -> Mask:
        """Return the tokens that are likely to follow `context`, of which only the last CONTEXT_TOKENS matter."""
        # A target may have a few more tokens than its draft.
        tokens = np.minimum(np.array(context[-CONTEXT_TOKENS:], np.int32), self._size - 1)
        mask, latest = self._always.copy(), tokens[-REGION_CONTEXT_TOKENS:]
        mask[tokens // PANEL_ROWS] = WHOLE_PANEL
        counts = np.bincount(np.unique(latest) // REGION_TOKENS)
        region_panels = REGION_TOKENS // PANEL_ROWS
        for region in np.flatnonzero(counts >= MIN_REGION_DENSITY * len(latest) * REGION_TOKENS / self._size):
            mask[region * region_panels : (region + 1) * region_panels] = WHOLE_PANEL
        return mask
