"""Defines the draft that uses a hybrid Qwen file's own multi-token prediction (MTP) block."""

from collections.abc import Sequence

from engine.files import ModelFile
from engine.models.attention import Attention
from engine.models.decoder import Decoder, Embedding, OutputHead
from engine.models.drafts.base import CANDIDATES, Draft, DraftLayout
from engine.models.layers import Layer, Linear, PreNormLayer, RMSNorm
from engine.models.layout import ModelLayout
from engine.models.qwen35 import HYBRIDS, hybrid_layer, hybrid_rope
from engine.models.rope import RotaryEmbedding
from engine.programs.builder import Builder
from engine.programs.operands import Extent, Rows
from engine.programs.ops import Op
from engine.programs.program import OpList, Purpose, Shape

MTP_ARCHITECTURES = (*HYBRIDS, "deepseek4")
# These tensors write the block's KV after every step of the target, so they are never parked.
CONTEXT_TENSORS = r"^rope|\.(embed_tokens|enorm|hnorm|eh_proj|attn_norm|attn_(k|v|kv|k_norm|kv_a_norm)|hc_attn_\w+)\."


class HiddenStateDraft(Draft):
    """The base of the drafts that take one pass for each token, from the last token and a hidden state.

    The first pass takes `target_state` as its `state_before`, and each later one the `state_after` of the one before.
    """

    target_state: Rows
    state_before: Rows
    state_after: Rows

    def shapes(self, streams: int) -> list[Shape]:
        return [Shape.holding(streams, streams, Purpose.DRAFT)]


def has_mtp_block(file: ModelFile) -> bool:
    """Whether the file has an MTP block of a kind that can be used as a draft."""
    is_supported = file.text("general.architecture") in MTP_ARCHITECTURES
    return is_supported and any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


class MtpDraft(HiddenStateDraft):
    """A draft that runs the target file's extra multi-token prediction layer, once for each draft token.

    At position p, it takes the target's hidden state at p and the token at p + 1, and predicts the token at p + 2.
    """

    kind = "mtp"
    ahead_tokens = 1
    streams = 1  # The number of residual streams in a hidden state.

    def __init__(self, target_layout: ModelLayout, target: Decoder) -> None:
        depth, (vocabulary, width) = len(target.layers), target.embedding.table.tensor.shape
        layout = DraftLayout(target_layout, target_layout.file, target_layout.architecture, CONTEXT_TENSORS)
        self.target, self.layout, own = target, layout, f"blk.{depth}.nextn"
        has_block = layout.architecture in MTP_ARCHITECTURES and layout.has(f"{own}.eh_proj.weight")
        layout.require(
            has_block, "--draft mtp needs a hybrid Qwen or DeepSeek-V4 file with an MTP block, and this has none"
        )
        layout.ignore(rf"(?!blk\.{depth}\.)")

        layout.next_group()
        self._norms = [RMSNorm.take(layout, f"{own}.{name}", width) for name in ("enorm", "hnorm")]
        self._joins = layout.split_columns(f"{own}.eh_proj.weight", width, [width, width])
        self._join_scale = layout.optional_vector(f"{own}.eh_proj.scale", 1)
        self._rope, self._layer = self._take_layer(depth)
        self._embedding, norm, head = target.embedding, target.head.norm, target.head.output
        if layout.has(f"{own}.embed_tokens.weight"):
            self._embedding = Embedding(layout.matrix(f"{own}.embed_tokens.weight", vocabulary, width))
        if layout.has(f"{own}.shared_head_norm.weight"):
            norm = RMSNorm.take(layout, f"{own}.shared_head_norm", width)
        if layout.has(f"{own}.shared_head_head.weight"):
            head = Linear.take(layout, f"{own}.shared_head_head", vocabulary, width)
        layout.refuse_leftovers()

        step, self.state_before = Builder(), Rows(Extent.ROWS, self.streams * width)
        x = self._joined(step, self.state_before)
        self._rope(step)
        self._layer(step, x)
        self.state_after = self._state(step, step.select_outputs(x), norm)
        self.logits = self.likely_logits(step, OutputHead(norm, head), self._head_input(step, self.state_after, norm))
        self.candidates = step.top_k(self.logits, CANDIDATES)
        self.op_lists = {True: OpList(step.ops, inputs=[self.state_before], results=[self.state_after])}

    def followup(self, hidden: Rows) -> tuple[Sequence[Op], Sequence[Rows]]:
        """Return the operations that write the MTP layer's KV after a step of the target, and what the host reads.

        The host reads the state that the block takes from `hidden`, which is also kept as `target_state`.
        """
        step = Builder()
        self.target_state = self._state(step, hidden, self.target.head.norm)
        self._rope(step)
        self._store_kv(step, self._joined(step, self.target_state))
        return step.ops, [self.target_state]

    def _take_layer(self, index: int) -> tuple[RotaryEmbedding, Layer]:
        rope = hybrid_rope(self.layout)
        return rope, hybrid_layer(self.layout, index, rope, attends=True)

    def _state(self, step: Builder, hidden: Rows, norm: RMSNorm) -> Rows:
        """Record the state that the block's next pass takes, from a last layer's output and its final norm."""
        return norm(step, hidden)

    def _head_input(self, step: Builder, state: Rows, norm: RMSNorm) -> Rows:
        """Record what the output matrix multiplies, from a result of `_state` and the final norm."""
        return state

    def _store_kv(self, step: Builder, x: Rows) -> None:
        """Record writing the layer's KV for its input x."""
        assert isinstance(self._layer, PreNormLayer) and isinstance(self._layer.mixer, Attention)
        self._layer.mixer.store_kv(step, self._layer.mixer_norm(step, x))

    def _joined(self, step: Builder, state: Rows) -> Rows:
        """Record the MTP layer's input: a projection of each row's normed token embedding and normed `state`."""
        x = step.matmul(self._joins[0], self._norms[0](step, self._embedding(step)))
        step.matmul(self._joins[1], self._norms[1](step, state), add_to=x)
        return step.scale(x, weight=self._join_scale) if self._join_scale else x
