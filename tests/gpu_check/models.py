"""Models of real shapes and random weights. To check another, add an entry to REAL_MODELS."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.files.blocks import Q4_K, Q6_K, BlockType
from tests.gpu_check import REHEARSING
from tests.support.models import random_blocks, write_gguf

DISTINCT_ROWS = 67  # Prime, so that neighbouring panels differ.


class RandomModel(NamedTuple):
    name: str
    metadata: dict[str, object]
    matrices: dict[str, tuple[BlockType, int, int]]  # Type, rows and columns.
    norms: dict[str, int]

    def path(self):
        """The file is written by the first stage that asks for it."""
        path = Path(os.environ.get("GPU_CHECK_MODELS") or _own_folder().name, f"{self.name}.gguf")
        if not path.exists():
            tensors = {name: np.ones(width) for name, width in self.norms.items()}
            tiled = {form: _tiled(*form) for form in dict.fromkeys(self.matrices.values())}
            tensors |= {name: (tiled[form], form[0]) for name, form in self.matrices.items()}
            write_gguf(path.with_suffix(".part"), self.metadata, tensors).rename(path)
        return path


def llama(name, *, layers, width, heads, kv_heads, ffn, vocabulary, usual=Q4_K, finer=Q6_K):
    """Types are mixed as in Q4_K_M: the output matrix is finer, as are the values and ffn_down of half the layers."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 131_072,
        "llama.embedding_length": width,
        "llama.feed_forward_length": ffn,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 500_000.0,
    }
    matrices = {"token_embd.weight": (usual, vocabulary, width), "output.weight": (finer, vocabulary, width)}
    norms = {"output_norm.weight": width}
    kv_width, eighth = width // heads * kv_heads, layers // 8
    for layer in range(layers):
        sensitive = finer if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else usual
        block = {
            "attn_q": (usual, width, width),
            "attn_k": (usual, kv_width, width),
            "attn_v": (sensitive, kv_width, width),
            "attn_output": (usual, width, width),
            "ffn_gate": (usual, ffn, width),
            "ffn_up": (usual, ffn, width),
            "ffn_down": (sensitive, width, ffn),
        }
        matrices |= {f"blk.{layer}.{part}.weight": form for part, form in block.items()}
        norms |= {f"blk.{layer}.{part}_norm.weight": width for part in ("attn", "ffn")}
    return RandomModel(name, metadata, matrices, norms)


def _tiled(block_type, rows, columns):
    """A few valid rows, repeated. Caches go by address, so the card gains nothing from the repeats."""
    distinct = random_blocks(block_type, DISTINCT_ROWS, columns, np.random.default_rng(rows), columns**-0.5)
    return distinct[np.arange(rows) % DISTINCT_ROWS]


@cache
def _own_folder():
    """For a stage that is run by itself."""
    return tempfile.TemporaryDirectory(prefix="gpu-check-")


REAL_MODELS = [
    llama("Llama-3-8B-Q4_K_M", layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocabulary=128_256),
]
TINY = llama("tiny", layers=1, width=256, heads=4, kv_heads=1, ffn=256, vocabulary=100)
MODELS = [TINY] if REHEARSING else REAL_MODELS
