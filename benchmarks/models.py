"""The models with random weights that exist only to be benchmarked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from engine.files.blocks import IQ2_XS, IQ3_XXS, IQ4_XS, MXFP4, Q4_K, Q5_K, Q6_K, Q8_0, BlockType
from engine.units import MIB
from testkit.models.blueprints import Blueprint
from testkit.models.headers import Tensor
from testkit.models.llama import random_blocks
from testkit.models.stand_ins import QWEN3_30B_A3B, StandIn

WEIGHT_TYPES = (Q4_K, Q5_K, Q6_K, IQ4_XS, IQ2_XS, IQ3_XXS, MXFP4)
MIN_DENSE_BYTES = 192 * MIB  # Six times the L3 cache of most desktop processors.
EMBEDDING_DEVIATION = 4.0  # A layer adds less than 1 to the residual stream.


@dataclass(frozen=True)
class EvenlyRouted(StandIn):
    """A stand-in in which each token picks its own experts, so that random tokens reach all of them about evenly.

    Its embedding is large enough to dominate every router's input. Otherwise attention's mean over the context would,
    and neighbouring tokens would share their experts.
    """

    def _contents(self, tensor: Tensor, rng: np.random.Generator) -> Iterable[memoryview]:
        if tensor.name != "token_embd.weight":
            return super()._contents(tensor, rng)
        return [memoryview(random_blocks(tensor.type, *tensor.shape, rng, EMBEDDING_DEVIATION).tobytes())]


# The vocabulary shrinks with the layers, so that the output matrix keeps its share of a step.
SIXTH_OF_30B = EvenlyRouted("Qwen3-30B-A3B-sixth-Q4_K_M", replace(QWEN3_30B_A3B.blueprint, layers=8, vocabulary=25_344))

# Attention and the vocabulary are small, so that the feed-forward matrices take nearly all of a step.
_MOSTLY_FFN = Blueprint(
    architecture="qwen3", vocabulary=2048, layers=1, width=2048, ffn=6144, heads=4, kv_heads=1, head_dim=128
)

# Its kernels take almost no time, so a request's time is the host's.
NARROW = StandIn("Narrow-Q8_0", replace(_MOSTLY_FFN, width=64, ffn=64, heads=1, head_dim=64), Q8_0, Q8_0)


def dense_of(weight_type: BlockType) -> StandIn:
    """Return a dense model whose matrices all have this type, with enough layers that no cache can hold them."""
    layers = math.ceil(MIN_DENSE_BYTES / (3 * _MOSTLY_FFN.ffn * weight_type.row_bytes(_MOSTLY_FFN.width)))
    return StandIn(f"Dense-{weight_type.name}", replace(_MOSTLY_FFN, layers=layers), weight_type, weight_type)


def experts_of(weight_type: BlockType) -> StandIn:
    """Return a model whose matrices all have this type, with experts of Qwen3-30B-A3B's size, but half as many."""
    blueprint = replace(_MOSTLY_FFN, architecture="qwen3moe", layers=6, ffn=768, experts=64, used_experts=8)
    return EvenlyRouted(f"Experts-{weight_type.name}", blueprint, weight_type, weight_type)
