"""Defines the base class and the layout that all draft models share."""

import math
import re
from collections.abc import Mapping, Sequence

from engine.errors import StartupError
from engine.files import ModelFile, Tensor
from engine.files.blocks import BF16, F16, F32, I32, I64, Q8_0, BlockType
from engine.models.decoder import Decoder, OutputHead
from engine.models.layout import ModelLayout, Role
from engine.models.page_layout import PageLayout
from engine.programs.builder import Builder
from engine.programs.operands import Rows
from engine.programs.ops import Op
from engine.programs.program import OpList, Shape

CANDIDATES = 8  # The number of top tokens that a draft returns for each position.
MAX_DRAFTING_STREAMS = 4  # With more streams than this, a step's rows are better spent on streams than on draft tokens.
COMMON_TOKENS = 32_768  # A draft's head always reads this many of the lowest ids, and of the rest only likely ones.
MAX_KEPT_F32_WEIGHTS = 65_536  # Quantising the input of so small a matrix costs about what it saves.
MAX_KEPT_F32_SIDE = 64  # Hyper-connections and convolutions have such thin matrices, and their kernels need floats.


class DraftLayout(ModelLayout):
    """Claims a draft model's tensors, and places its weights, KV and recurrent state after those of its target.

    Its weight groups are appended to the target's own list. Tensors whose names match the regex `context` run on every
    token of the target, so they join a group that is never parked. Only such a draft's KV keeps pace with the
    target's, so only it can give back the pages behind a window. Any other may be far behind.
    """

    is_draft = True

    def __init__(self, target: ModelLayout, file: ModelFile, architecture: str, context: str | None = None) -> None:
        super().__init__(file, architecture, target.kv_config, frees_pages=context is not None)
        self.groups, self.recurrent_bytes, self.context_tokens = (
            target.groups,
            target.recurrent_bytes,
            target.context_tokens,
        )
        self.pages = PageLayout(dict(target.pages.page_bytes))
        self._target_path, self._context, self._context_group = target.file.path, context, len(self.groups)
        # In any other file, a matrix is F32 because it is sensitive to rounding, as a router is.
        self._is_f32_file = all(tensor.type in (F32, I32, I64) for tensor in file.tensors.values())
        if context:
            super().next_group(Role.DRAFT_CONTEXT)

    def next_group(self, role: Role = Role.DRAFT, layer: int | None = None) -> None:
        """Start a new group of weights that share a lease. The arguments are ignored: its role is always DRAFT."""
        super().next_group(Role.DRAFT)

    def require_match(self, what: str, own: object, targets: object, *, matches: bool | None = None) -> None:
        """Raise a StartupError that names both files unless the draft's value `own` equals the target's value.

        If `matches` is given, it replaces the test for equality.
        """
        if not (own == targets if matches is None else matches):
            files = f"{self.file.path} is not a draft for {self._target_path}"
            raise StartupError(f"{files}: {what} is {own} in the draft, and {targets} in the target")

    def _loaded_type(self, matrix: Tensor) -> BlockType:
        """Return Q8_0 for a matrix of floats. That at least halves a draft's memory and time, and changes no token."""
        is_large = math.prod(matrix.shape) > MAX_KEPT_F32_WEIGHTS and min(matrix.shape) > MAX_KEPT_F32_SIDE
        pays = matrix.type in (F16, BF16) or (self._is_f32_file and is_large)
        return Q8_0 if pays and matrix.shape[-1] % Q8_0.block_weights == 0 else matrix.type

    def _group_for(self, name: str) -> int:
        return self._context_group if self._context and re.search(self._context, name) else super()._group_for(name)


class Draft:
    """The base class of draft models, which record their own operations and any that they add to the target's."""

    kind: str
    layout: DraftLayout
    target: Decoder
    op_lists: Mapping[bool, OpList]  # Keyed by whether any row needs candidates.
    # The CANDIDATES most likely tokens for each output row.
    candidates: Rows
    # How many positions past the last known token the draft writes KV for, however few draft tokens are verified.
    reach_tokens = 0
    ahead_tokens = 0  # How many later tokens affect the draft's KV at a position.
    follows_prompt = True  # Whether `target_pass` and `followup` must run in full on steps that need no logits.
    masked_tokens = 0  # The size of the vocabulary, if the draft's head reads only what each row's mask allows.

    def shapes(self, streams: int) -> list[Shape]:
        """Return the shapes of the largest programs that the draft runs to propose tokens for `streams` sequences."""
        raise NotImplementedError

    def prefill_shapes(self, rows: int) -> list[Shape]:
        """Return the shapes of the draft's own largest programs for prefilling `rows` tokens. By default, none."""
        return []

    def likely_logits(self, step: Builder, head: OutputHead, normed: Rows) -> Rows:
        """Record the draft's logits. Of a large vocabulary, only those of the likely tokens are computed.

        The proposer chooses those tokens for each pass: see engine/speculation/likely_tokens.py.
        """
        vocabulary_size = head.output.weight.rows
        self.masked_tokens = vocabulary_size if vocabulary_size > COMMON_TOKENS else 0
        return head.logits(step, normed, is_masked=self.masked_tokens > 0)

    def target_pass(self, step: Builder) -> Rows:
        """Record the target's embedding and layers, and return its hidden states before the final norm.

        A subclass may also record draft operations that read the layers' outputs.
        """
        return self.target.hidden(step)

    def followup(self, hidden: Rows) -> tuple[Sequence[Op], Sequence[Rows]]:
        """Return the draft's operations to run after each step of the target, and the scratch that the host then reads.

        By default both are empty. `hidden` is the target's hidden states before the final norm. When these operations
        run, each row's input token has been replaced by the token that follows it.
        """
        return (), ()
