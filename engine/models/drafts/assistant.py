"""Defines Gemma 4's assistant, a draft of a few narrow Gemma layers that attend to the target's own KV cache."""

from collections.abc import Sequence

from engine.files import ModelFile
from engine.models.attention import Attention, AttentionConfig, window_sizes
from engine.models.decoder import Decoder, OutputHead
from engine.models.drafts.base import CANDIDATES, DraftLayout
from engine.models.drafts.mtp import HiddenStateDraft
from engine.models.gemma4 import GemmaLayer, take_ropes
from engine.models.layers import Linear, RMSNorm
from engine.models.layout import ModelLayout
from engine.programs.builder import Builder
from engine.programs.operands import Extent, PagedKV, Rows
from engine.programs.ops import Op
from engine.programs.program import OpList

ASSISTANT = "gemma4-assistant"


class AssistantDraft(HiddenStateDraft):
    """A draft whose layers have only queries. Each reads the target's last KV cache of its kind, windowed or full.

    It stores nothing, so it has nothing to prefill or roll back.
    """

    kind = "assistant"
    follows_prompt = False

    def __init__(self, file: ModelFile, target_layout: ModelLayout, target: Decoder) -> None:
        layout = DraftLayout(target_layout, file, ASSISTANT)
        self.target, self.layout, (vocabulary, target_width) = target, layout, target.embedding.table.tensor.shape
        layout.require_match("the architecture of the target", "gemma4", target_layout.architecture)
        layout.require_match("the width of the target", layout.size("embedding_length_out"), target_width)
        width = layout.size("embedding_length")

        layout.next_group()
        of_token, of_state = layout.split_columns("nextn.pre_projection.weight", width, [target_width] * 2)
        layers = self._take_layers(_last_caches(target_layout, target))
        norm = RMSNorm.take(layout, "output_norm")
        to_state = Linear.take(layout, "nextn.post_projection", target_width, width)
        layout.next_group()
        table = layout.matrix("token_embd.weight", None, width)  # It serves only as the output matrix.
        layout.require_match("the size of the vocabulary", table.rows, vocabulary)
        layout.ignore(r"masked_embd_")  # Its authors' way to read a part of the head. `likely_logits` replaces it.
        layout.refuse_leftovers()

        step, self.state_before = Builder(), Rows(Extent.ROWS, target_width)
        x = step.matmul(of_token, target.embedding.plain(target.embedding.scale)(step))
        step.matmul(of_state, self.state_before, add_to=x)
        for rope in self._ropes:
            rope(step)
        for layer in layers:
            layer(step, x)
        normed = norm(step, step.select_outputs(x))
        self.state_after = to_state(step, normed)
        self.logits = self.likely_logits(step, OutputHead(norm, Linear(table)), normed)
        self.candidates = step.top_k(self.logits, CANDIDATES)
        self.op_lists = {True: OpList(step.ops, inputs=[self.state_before], results=[self.state_after])}

    def target_pass(self, step: Builder) -> Rows:
        hidden = self.target.hidden(step)
        self.target_state = self.target.head.norm(step, hidden)
        return hidden

    def followup(self, hidden: Rows) -> tuple[Sequence[Op], Sequence[Rows]]:
        return (), [self.target_state]

    def _take_layers(self, caches: dict[bool, PagedKV]) -> list[GemmaLayer]:
        """Claim the layers and their ropes. `caches` has the target's, by whether the layer has a window."""
        layout, layers = self.layout, []
        window_of, (full, windowed) = window_sizes(layout, period=6), take_ropes(layout)
        self._ropes = [rope for _, rope in (full, windowed)]
        for index in range(layout.size("block_count")):
            has_window = window_of(index) > 0
            (head_dim, rope), kv = windowed if has_window else full, caches.get(has_window)
            layout.require_match(f"the head size of layer {index}", head_dim, kv and kv.head_dim)
            config = AttentionConfig(head_dim, rope, scale=1.0, norms_heads=True)
            layers.append(GemmaLayer.take(layout, index, Attention.take(layout, index, config, kv)))
        return layers


def _last_caches(target_layout: ModelLayout, target: Decoder) -> dict[bool, PagedKV]:
    """Return the KV caches of the target's last layer with a window, under True, and of its last without one."""
    window_of, caches = window_sizes(target_layout, period=6), {}
    for index, layer in enumerate(target.layers):
        assert isinstance(layer, GemmaLayer) and isinstance(layer.attention.inner, Attention)
        caches[window_of(index) > 0] = layer.attention.inner.kv
    return caches
