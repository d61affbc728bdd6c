"""Qwen3.5 and 3.6, dense or with experts: hybrids in which most layers are a Gated DeltaNet, and a few attend."""

from collections.abc import Callable

import numpy as np

from engine.models.attention import Attention, Heads
from engine.models.delta_net import DeltaNet
from engine.models.experts import Experts
from engine.models.layers import Decoder, GatedMLP, Layer, RMSNorm
from engine.models.parts import Parts


def qwen35(parts: Parts) -> Decoder:
    return _hybrid(parts, has_experts=False)


def qwen35moe(parts: Parts) -> Decoder:
    return _hybrid(parts, has_experts=True)


def _hybrid(parts: Parts, *, has_experts: bool) -> Decoder:
    attends = _attending_layers(parts)

    def layer(index: int, width: int) -> Layer:
        block = f"blk.{index}"
        return Layer(
            RMSNorm.take(parts, f"{block}.attn_norm", width),
            Attention.take(parts, block, width, Heads.GATED) if attends(index) else DeltaNet.take(parts, block, width),
            RMSNorm.take(parts, f"{block}.post_attention_norm", width),
            Experts.take(parts, index, width, with_shared=True) if has_experts else GatedMLP.take(parts, block, width),
        )

    return Decoder.take(parts, layer)


def _attending_layers(parts: Parts) -> Callable[[int], bool]:
    """Newer files have a flag for each block, and older ones an interval."""
    key = f"{parts.architecture}.attention.recurrent_layers"
    if key not in parts.file.metadata:
        interval = parts.size("full_attention_interval", 4)
        return lambda index: (index + 1) % interval == 0
    recurrent = np.asarray(parts.file.metadata[key])
    fits = recurrent.dtype.kind in "biu" and recurrent.shape == (parts.size("block_count"),)
    parts.require(fits, f"{key} is not one flag for each block")
    return lambda index: not recurrent[index]
