"""Defines the classic kind of draft: a separate, small language model."""

from engine.files import ModelFile
from engine.files.defects import quoted
from engine.models.architectures import architecture_of, take_decoder
from engine.models.decoder import Decoder
from engine.models.drafts.base import CANDIDATES, Draft, DraftLayout
from engine.models.layout import ModelLayout
from engine.programs.builder import Builder
from engine.programs.program import OpList, Purpose, Shape

MAX_ROWS = 64  # The limit for one pass during decoding. A draft that is further behind catches up over several steps.
MAX_OUTPUTS = 8  # The rows of such a pass that get logits: one for each stream, and the rest for the lookup's tokens.
MAX_PADDING_TOKENS = 128  # The larger models of a family often pad their vocabulary with unused tokens.


class SmallDraft(Draft):
    """A draft that is an ordinary model of any supported architecture. It must have the target's tokens."""

    kind = "model"

    def __init__(self, file: ModelFile, target_layout: ModelLayout, target: Decoder) -> None:
        self.target, self.layout = target, DraftLayout(target_layout, file, architecture_of(file))
        decoder = take_decoder(self.layout)
        self.is_recurrent = self.layout.recurrent_bytes > target_layout.recurrent_bytes
        self.vocabulary_size, target_size = decoder.embedding.table.rows, target.embedding.table.rows
        is_near = 0 <= target_size - self.vocabulary_size <= MAX_PADDING_TOKENS
        self.layout.require_match("the size of the vocabulary", self.vocabulary_size, target_size, matches=is_near)
        own, targets = (each.texts("tokenizer.ggml.tokens", list[str]()) for each in (file, target_layout.file))
        for token, (ours, theirs) in enumerate(zip(own, targets, strict=False)):
            if ours != theirs:
                self.layout.require_match(f"token {token}", quoted(ours), quoted(theirs), matches=False)

        step = Builder()
        hidden = decoder.hidden(step)
        without_logits = OpList(step.ops)
        self.logits = self.likely_logits(step, decoder.head, decoder.head.norm(step, step.select_outputs(hidden)))
        self.candidates = step.top_k(self.logits, CANDIDATES)
        self.op_lists = {True: OpList(step.ops), False: without_logits}

    def shapes(self, streams: int) -> list[Shape]:
        return [Shape.holding(MAX_ROWS, MAX_OUTPUTS, Purpose.DRAFT)]

    def prefill_shapes(self, rows: int) -> list[Shape]:
        return [Shape.holding(rows, 0, Purpose.DRAFT)]
