"""Defines the DFlash, DFlash 2 and DSpark drafts, whose few layers predict a block of masked tokens in one pass.

Their context comes from taps, which are the target's residual stream after some of its layers. Each step of the target
at once projects its taps into the draft's keys and values, so the taps themselves are never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine.files.drafts import ARCHITECTURE, BlockDraftFile
from engine.models.attention import Attention, AttentionConfig
from engine.models.compressed_attention import CompressedAttention
from engine.models.decoder import Decoder
from engine.models.deepseek4 import DeepSeekLayer
from engine.models.drafts.base import CANDIDATES, Draft, DraftLayout
from engine.models.drafts.dflash2 import Convolved, Selector
from engine.models.hyper_connections import mean_of_streams
from engine.models.layers import GatedMLP, Linear, PreNormLayer, RMSNorm, Sublayer, head_dim_of
from engine.models.layout import ModelLayout
from engine.models.rope import Pairing, RotaryEmbedding
from engine.programs.builder import Builder
from engine.programs.dflash_ops import MapTokens
from engine.programs.operands import Extent, Matrix, Rows, Vector
from engine.programs.program import OpList, Purpose, Shape

# These tensors turn taps into the draft's KV in every step of the target, so they are never parked.
CONTEXT_TENSORS = r"^(rope|fc|hidden_norm)|\.(attn_k|attn_v|attn_k_norm|attn_kv|attn_kv_a_norm)\."
MAX_BLOCK_TOKENS = 64
NOISE_FEATURES = 128


@dataclass(frozen=True)
class Markov:
    """DSpark's Markov head, which adds a low-rank correction to each row's logits from the preceding token.

    It may also have a confidence head, which estimates how likely the row's draft token is to be accepted.
    """

    by_token: Matrix
    to_logits: Matrix
    confidence: tuple[Linear, Linear] | None  # Projections of the row's hidden state and of the preceding token.

    @classmethod
    def take(cls, layout: DraftLayout, vocabulary: int, logits_width: int, width: int) -> Self:
        shape = layout.file.tensors["markov_w1.weight"].shape
        layout.require_match("the size of the vocabulary", shape[0], vocabulary)
        rank = shape[-1]
        by_token = layout.matrix("markov_w1.weight", vocabulary, rank)
        to_logits = layout.matrix("markov_w2.weight", logits_width, rank)
        if not layout.has("conf_proj.weight"):
            return cls(by_token, to_logits, None)
        of_state, of_token = layout.split_columns("conf_proj.weight", 1, [width, rank])
        return cls(
            by_token, to_logits, (Linear(of_state, layout.optional_vector("conf_proj.bias", 1)), Linear(of_token))
        )


@dataclass(frozen=True)
class ReducedVocabulary:
    """A draft's own output matrix, with rows for only some of the target's tokens, and the token of each row."""

    output: Linear
    target_tokens: Vector

    @classmethod
    def take(cls, layout: DraftLayout, file: BlockDraftFile, vocabulary: int, width: int) -> Self | None:
        """Claim the matrix and read the file's table of tokens (`d2t`), or return None if it has no table."""
        if (tokens := file.target_tokens(vocabulary)) is None:
            return None
        layout.require(len(tokens) >= CANDIDATES, f"its vocabulary has {len(tokens)} tokens, under {CANDIDATES}")
        layout.ignore(r"d2t\.weight$")
        output = Linear.take(layout, "output", len(tokens), width)
        return cls(output, layout.constant(tokens.astype(np.float32), name="d2t"))


class BlockDraft(Draft):
    """A DFlash or DSpark draft, which predicts a block of tokens in one pass from the last token and mask tokens.

    It shares the target's token embedding and, unless its vocabulary is reduced, its output head. It attends to KV
    projected from the target's hidden states.

    It is DSpark if it has a Markov head, which corrects each row's logits from the preceding token. It is DFlash 2
    if it has a selector, and `candidates` then has a row's tokens once for each candidate of the row before.
    """

    def __init__(self, file: BlockDraftFile, target_layout: ModelLayout, target: Decoder) -> None:
        layout = DraftLayout(target_layout, file, ARCHITECTURE, CONTEXT_TENSORS)
        self.target, self.layout, (vocabulary, width) = target, layout, target.embedding.table.tensor.shape
        self.block_tokens, self.mask_token = (
            layout.size("block_size", 16),
            file.integer(f"{ARCHITECTURE}.mask_token_id"),
        )
        self.reach_tokens = self.block_tokens - 1
        self.first_draft_row = 0 if file.flag(f"{ARCHITECTURE}.sample_from_anchor") else 1
        layout.require(1 < self.block_tokens <= MAX_BLOCK_TOKENS, f"a block of {self.block_tokens} is not supported")
        layout.require_match("the width", layout.size("embedding_length"), width)
        layout.require_match("the size of the vocabulary", layout.size("vocab_size", vocabulary), vocabulary)
        in_range = 0 <= self.mask_token < vocabulary
        layout.require_match("the mask token", self.mask_token, f"ids end at {vocabulary - 1}", matches=in_range)

        self._taps = _taps(layout, len(target.layers), width)
        self._fusions = layout.split_columns("fc.weight", width, [width] * len(self._taps))
        self._context_norm = RMSNorm.take(layout, "hidden_norm", width)
        self._rope, self._layers = self._take_backbone(file)
        norm = RMSNorm.take(layout, "output_norm", width)
        self._reduced = ReducedVocabulary.take(layout, file, vocabulary, width)
        logits_width = self._reduced.target_tokens.length if self._reduced else vocabulary
        self.markov = Markov.take(layout, vocabulary, logits_width, width) if layout.has("markov_w1.weight") else None
        has_selector = layout.has("selector_hidden.weight") or file.integer(f"{ARCHITECTURE}.selector_rank", 0)
        layout.require(not (self.markov and has_selector), "it has both a Markov head and a selector")
        self.selector = Selector.take(layout, vocabulary, logits_width) if has_selector else None
        self.kind = "dspark" if self.markov else "dflash2" if self.selector else "dflash"
        noise = None
        if file.flag(f"{ARCHITECTURE}.log_snr_conditioning", layout.has("log_snr_fc1.weight")):
            noise = (
                Linear.take(layout, "log_snr_fc1", width, NOISE_FEATURES),
                Linear.take(layout, "log_snr_fc2", width, width),
            )
        # The file's embedding, and its output head unless that is reduced, are copies of the target's.
        layout.ignore(r"token_embd\.|output\.|conf_proj\.|log_snr_")
        layout.refuse_leftovers()
        self._build_op_list(norm, noise)

    def shapes(self, streams: int) -> list[Shape]:
        return [Shape.holding(streams * self.block_tokens, streams * self.block_tokens, Purpose.DRAFT)]

    def target_pass(self, step: Builder) -> Rows:
        """Record the target's embedding and layers, and return its hidden states before the final norm.

        The outputs of some of those layers are also projected into keys and values, and stored in the draft's KV cache.
        """
        fused = None
        for index, x in enumerate(self.target.layer_outputs(step)):
            for tap, fusion in zip(self._taps, self._fusions, strict=True):
                if tap == index:
                    tapped = x if x.width == fusion.columns else mean_of_streams(step, x)
                    fused = step.matmul(fusion, tapped, add_to=fused)
        assert fused is not None
        context = self._context_norm(step, fused)
        self._rope(step)
        for layer in self._layers:
            mixer = (
                layer.mixer.inner if isinstance(layer.mixer, Convolved) else layer.mixer
            )  # Context is not convolved.
            assert isinstance(mixer, Attention | CompressedAttention)
            mixer.store_kv(step, context)
        return x

    def _take_backbone(self, file: BlockDraftFile) -> tuple[RotaryEmbedding, Sequence[PreNormLayer | DeepSeekLayer]]:
        """Claim the draft's layers, and return their rope and them."""
        rope = RotaryEmbedding.take(self.layout, head_dim_of(self.layout), Pairing.HALVES)
        return rope, [self._take_layer(file, index, rope) for index in range(self.layout.size("block_count"))]

    def _run_backbone(self, step: Builder, x: Rows, norm: RMSNorm) -> tuple[Rows, Rows]:
        """Record the layers and the final `norm`. Return the inputs of the output matrix and of the confidence head."""
        for layer in self._layers:
            layer(step, x)
        state = norm(step, step.select_outputs(x))
        return state, state

    def _take_layer(self, file: BlockDraftFile, index: int, rope: RotaryEmbedding) -> PreNormLayer:
        layout, block = self.layout, f"blk.{index}"
        window_tokens, sees_ahead = file.mask_of(index)
        layout.require(not 0 < window_tokens < self.block_tokens, f"its window of {window_tokens} is under a block")
        layout.kv_config = replace(layout.kv_config, window_tokens=window_tokens, sees_ahead=sees_ahead)
        layout.next_group()

        def convolved(name: str, inner: Sublayer) -> Sublayer:
            name = f"{block}.{name}_conv"
            is_convolved = layout.has(f"{name}_base.weight") or file.integer(f"{ARCHITECTURE}.conv_kernel_size", 0)
            return Convolved.take(layout, name, inner) if is_convolved else inner

        config = AttentionConfig(head_dim_of(layout), rope, norms_heads=True)
        return PreNormLayer(
            RMSNorm.take(layout, f"{block}.attn_norm"),
            convolved("attn", Attention.take(layout, index, config)),
            RMSNorm.take(layout, f"{block}.ffn_norm"),
            convolved("ffn", GatedMLP.take(layout, index)),
        )

    def _build_op_list(self, norm: RMSNorm, noise: tuple[Linear, Linear] | None) -> None:
        """Record in `op_lists` the draft's pass over a block of tokens, which ends in each row's likeliest tokens.

        `norm` is the final norm, and `noise` is an optional MLP that adds a noise level to the embeddings. For DSpark,
        a second list of operations finds the likeliest tokens instead. Each run of it finishes one row for each stream,
        after correcting that row's logits from the token chosen before it.
        """
        step, followup = Builder(), Builder()
        embedding, head, optional = self.target.embedding, self.target.head, self.layout.optional_number
        # The draft's file may give its own scales for the table and the head that it shares.
        x = embedding.plain(optional("embedding_scale") or embedding.scale)(step)
        # The host writes each row's noise features, and rows of ones that make SwiGLU a plain SiLU.
        self.noise_inputs: list[Rows] = []
        if noise:
            features, ones = self.noise_inputs = [Rows(Extent.ROWS, NOISE_FEATURES), replace(x)]
            noise[1](step, step.swiglu(noise[0](step, features), ones), add_to=x)
        self._rope(step)
        state, confidence_input = self._run_backbone(step, x, norm)
        confidence = self.markov and self.markov.confidence
        self.confidence_terms = [confidence[0](step, confidence_input)] if confidence else []
        scale, cap = optional("logit_scale") or head.scale, optional("final_logit_softcapping") or head.cap
        head = replace(head, output=self._reduced.output if self._reduced else head.output, scale=scale, cap=cap)
        # A reduced vocabulary has only likely tokens already, under ids of its own.
        self.logits = head.logits(step, state) if self._reduced else self.likely_logits(step, head, state)
        if self.markov:
            self.logits = followup.select_outputs(self.logits)
            previous = followup.embed(self.markov.by_token)
            if confidence:
                self.confidence_terms.append(confidence[1](followup, previous))
            followup.matmul(self.markov.to_logits, previous, add_to=self.logits)
        self.candidates = self._rank(followup if self.markov else step, state)
        results = [self.logits, *self.confidence_terms]
        self.op_lists = {True: OpList(step.ops, followup.ops, self.noise_inputs, results)}

    def _rank(self, step: Builder, state: Rows) -> Rows:
        """Record each row's likeliest tokens, by the target's ids. `state` is the input of the output matrix."""
        candidates = step.top_k(self.logits, self.selector.count if self.selector else CANDIDATES)
        if self._reduced:
            candidates = step.record(MapTokens(candidates, self._reduced.target_tokens, replace(candidates)))
        return self.selector(step, state, candidates) if self.selector else candidates


def _taps(layout: DraftLayout, depth: int, width: int) -> list[int]:
    """Return the indices of the target's layers whose outputs the draft reads, or raise if any is not below `depth`.

    If the file does not list them, they are spread evenly from the target's second layer to its third from last. A
    single one is the middle layer.
    """
    layout.require_match("the depth of the target", layout.size("target_depth", depth), depth)
    layout.require(layout.has("fc.weight"), "tensor fc is missing")
    count = max(layout.file.tensors["fc.weight"].shape[-1] // width, 1)
    spread = [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
    given = layout.file.integers(f"{ARCHITECTURE}.taps", None)
    taps: list[int] = spread if given is None else given.tolist()
    in_range = bool(taps) and all(0 <= tap < depth for tap in taps)
    layout.require_match("the list of tapped layers", taps, f"layers end at {depth - 1}", matches=in_range)
    return taps
