"""Lists the CUDA modules (compilation units), for tests and tools. Of those with too many variants it lists samples."""

from collections.abc import Sequence
from itertools import chain, starmap
from typing import NamedTuple

from engine.backends.cuda.deepseek import ENTRIES, STREAMS, vector_attention_module
from engine.backends.cuda.dflash import DFLASH
from engine.backends.cuda.kv_modules import HEADS, PADDED_HEAD_DIMS, attention_module, store_module, tail_module
from engine.backends.cuda.module import Module
from engine.backends.cuda.modules import (
    COMMON,
    DELTA_NET,
    HADAMARD,
    LAYER_NORM,
    RANK,
    ROUTING,
    embedding_module,
    experts_module,
    masked_matmul_module,
    plain_matmuls_module,
)
from engine.backends.cuda.tiles import FEW_ROWS, MEASURED_ROWS, Operand, Task, candidates
from engine.files.blocks import BF16, BLOCK_TYPES, F16, F32, Q4_K, Q6_K, Q8_0, BlockType
from engine.programs.kv_config import EXACT, MIN_TAIL_TOKENS, TILE_TOKENS, CacheType, KVConfig
from engine.programs.operands import PagedKV, PageKind

# These modules do not depend on the weight type or the head size.
SHARED_MODULES = (COMMON, HEADS, DELTA_NET, ROUTING, RANK, HADAMARD, LAYER_NORM, DFLASH)
DEEPSEEK_MODULES = (STREAMS, ENTRIES, *map(vector_attention_module, (64, 512)))


class CacheSample(NamedTuple):
    """A layer's KV cache, as far as it decides which kernels write and read it."""

    head_dim: int
    kv_config: KVConfig
    page_tokens: int = 0  # If they are not the configuration's own, as in a draft whose model has KVarN.

    @property
    def modules(self) -> list[Module]:
        tail = PagedKV(1, self.head_dim, 0) if self.kv_config.tail_tokens else None
        kind = PageKind(page_tokens=self.page_tokens or self.kv_config.page_tokens)
        kv = PagedKV(1, self.head_dim, 0, self.kv_config, kind, tail)
        return [attention_module(kv), store_module(kv), *([tail_module(kv)] if tail else [])]


# Attention has too many variants to test them all. These use every type that codes a token alone for both keys and
# values, and every width of KVarN's codes and tiles.
ATTENTION_SAMPLES = (
    *(CacheSample(head_dim, EXACT) for head_dim in PADDED_HEAD_DIMS),
    CacheSample(10, KVConfig(window_tokens=1)),
    CacheSample(64, KVConfig(CacheType.q8_0, CacheType.q4_0, window_tokens=3)),
    CacheSample(128, KVConfig(CacheType.tq3_0, CacheType.f16, window_tokens=64)),
    CacheSample(128, KVConfig(sees_ahead=True)),
    CacheSample(128, KVConfig(CacheType.q8_0, CacheType.q8_0, window_tokens=16, sees_ahead=True)),
    CacheSample(256, KVConfig(CacheType.q4_0, CacheType.tq3_0)),
    CacheSample(256, KVConfig(CacheType.q4_0, CacheType.q4_0)),
    CacheSample(256, KVConfig(CacheType.q8_0, CacheType.q8_0)),
    CacheSample(256, KVConfig(window_tokens=1024)),
    CacheSample(256, KVConfig(CacheType.q8_0, CacheType.q8_0, window_tokens=1024)),
    CacheSample(512, KVConfig(CacheType.q4_0, CacheType.tq3_0)),
    CacheSample(512, KVConfig(CacheType.q8_0, CacheType.q8_0)),
    CacheSample(128, KVConfig(CacheType.q4_0, CacheType.q4_0, window_tokens=16, sees_ahead=True), TILE_TOKENS),
    CacheSample(256, KVConfig(CacheType.q8_0, CacheType.q8_0), TILE_TOKENS),
    CacheSample(128, KVConfig.of(CacheType.f16, CacheType.tq3_0, MIN_TAIL_TOKENS)),
    CacheSample(256, KVConfig.of(CacheType.q4_0, CacheType.q4_0, MIN_TAIL_TOKENS)),
    CacheSample(64, KVConfig.of(CacheType.kvarn3, CacheType.kvarn2, MIN_TAIL_TOKENS)),
    CacheSample(160, KVConfig.of(CacheType.kvarn5, CacheType.kvarn8, MIN_TAIL_TOKENS)),
    CacheSample(256, KVConfig.of(CacheType.kvarn4, CacheType.kvarn4, MIN_TAIL_TOKENS)),
    CacheSample(512, KVConfig.of(CacheType.kvarn7, CacheType.kvarn6, MIN_TAIL_TOKENS)),
)

# The pipelined matmul is compiled for each mixture of weight types in a model. Each sample here is a pair: the types of
# the wide matrices, and the types of the thin ones.
MIXTURE_SAMPLES = (
    ((Q4_K,), (F32,)),
    ((Q4_K, Q6_K), ()),
    ((Q4_K, Q6_K), (F32,)),
    ((Q8_0, BF16), (BF16,)),
    ((F16,), (F16,)),
)


def pipelined_modules(wide: Sequence[BlockType], thin: Sequence[BlockType] = ()) -> list[Module]:
    """Return a compilation unit for each block shape of the fused matmul kernel with this mix of weight types.

    `wide` has the types of the matrices that run on tensor cores, and `thin` those of float matrices with few outputs.
    """
    operands = [tuple(Operand(each, 32) for each in types) for types in (wide, thin)]
    counts = [rows for rows in MEASURED_ROWS if rows <= FEW_ROWS or len((*wide, *thin)) == 1]
    tiles = [tile for rows in counts for tile in candidates(Task(operands[0], operands[1], 1024, rows))]
    return list(dict.fromkeys(tile.module for tile in tiles if tile.module))


def modules_of(block_type: BlockType) -> list[Module]:
    """Return the CUDA compilation units for one weight type: its embedding, matmul and expert kernels."""
    pipelined = [] if block_type is F32 else pipelined_modules([block_type])
    makers = (embedding_module, plain_matmuls_module, masked_matmul_module, experts_module)
    return [*(make(block_type) for make in makers), *pipelined]


def all_modules() -> list[Module]:
    """Return the CUDA compilation units: the common ones, those of each weight type, and samples of the rest.

    Only sampled are the variants of attention and of storing KV, and the matmuls that mix weight types in one launch.
    """
    caches = (module for sample in ATTENTION_SAMPLES for module in sample.modules)
    matmuls = chain(*map(modules_of, BLOCK_TYPES), *starmap(pipelined_modules, MIXTURE_SAMPLES))
    return [*dict.fromkeys([*SHARED_MODULES, *DEEPSEEK_MODULES, *caches]), *matmuls]
