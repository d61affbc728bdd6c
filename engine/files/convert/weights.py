"""The tensors of the new file: which there are, in what type, and their bytes a slice at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.files.blocks import BF16, F16, F32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, BlockType
from engine.files.convert.architectures import OUTPUT, Model
from engine.files.convert.safetensors import StoredTensor
from engine.files.defects import Defect, quoted

TARGET_TYPES = {block_type.name: block_type for block_type in (F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1)}
SLICE_WEIGHTS = 1 << 18  # Quantising makes several temporaries of this size, which then stay in the processor's cache.
DERIVED_SUFFIX = ".rotary_emb.inv_freq"  # Older checkpoints store this, though it follows from the settings.


@dataclass(frozen=True)
class Weight:
    name: str
    type: BlockType
    shape: tuple[int, ...]
    values: Iterable[NDArray[np.float32]]  # Consecutive slices, read from the checkpoint as they are asked for.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1])

    def encoded(self) -> Iterator[bytes]:
        largest = np.finfo(np.float32 if self.type in (F32, BF16) else np.float16).max  # Block scales are F16 too.
        for values in self.values:
            if not np.abs(values).max() <= largest:
                raise Defect(f"tensor {quoted(self.name)} has a value that is not finite in {self.type.name}")
            yield gguf.quantize(values, gguf.GGMLQuantizationType(self.type.gguf_id)).tobytes()


def target_type(name: str | None) -> BlockType:
    if name is None:
        return Q8_0
    if name.upper() in TARGET_TYPES:
        return TARGET_TYPES[name.upper()]
    remedy = "; for a K-quant, convert to F16 and run llama-quantize on the result" if "_K" in name.upper() else ""
    raise Defect(f"cannot convert to {quoted(name)}, only to {', '.join(TARGET_TYPES)}{remedy}")


def plan_weights(model: Model, stored: Mapping[str, StoredTensor], block_type: BlockType) -> list[Weight]:
    """Match the checkpoint's tensors with the model's parts. Any that is missing, misshapen or left over is refused."""
    unclaimed = {name: tensor for name, tensor in stored.items() if not name.endswith(DERIVED_SUFFIX)}
    if model.config.tie_word_embeddings:
        unclaimed.pop(f"{OUTPUT.source}.weight", None)
    weights = []
    if (divisors := model.rope.divisors) is not None:
        weights.append(Weight("rope_freqs.weight", F32, divisors.shape, [divisors]))

    for part in model.parts():
        matrix_shape = tuple(model.sizes[axis] for axis in part.axes)
        shapes = {"weight": matrix_shape}
        if f"{part.source}.bias" in unclaimed:
            shapes["bias"] = matrix_shape[:1]
        for kind, shape in shapes.items():
            tensor = _claim(unclaimed, f"{part.source}.{kind}", shape)
            values = _paired(tensor, model.config.head_width) if part.paired else tensor.slices(_slice_rows(shape))
            weights.append(Weight(f"{part.target}.{kind}", _storage(shape, block_type), shape, values))

    if unclaimed:
        raise Defect(f"tensor {quoted(min(unclaimed))} has no place in the model that config.json describes")
    return weights


def _claim(unclaimed: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    if name not in unclaimed:
        raise Defect(f"tensor {quoted(name)} is missing")
    tensor = unclaimed.pop(name)
    if tensor.shape != shape:
        raise Defect(f"tensor {quoted(name)} is {quoted(list(tensor.shape))}, but config.json implies {list(shape)}")
    return tensor


def _storage(shape: tuple[int, ...], block_type: BlockType) -> BlockType:
    if len(shape) == 1:
        return F32
    return F16 if shape[-1] % block_type.block_weights else block_type


def _slice_rows(shape: tuple[int, ...], multiple_of: int = 1) -> int:
    return max(1, SLICE_WEIGHTS // (math.prod(shape[1:]) * multiple_of)) * multiple_of


def _paired(tensor: StoredTensor, head_width: int) -> Iterator[NDArray[np.float32]]:
    """Interleave the two halves of every head's rows."""
    for rows in tensor.slices(_slice_rows(tensor.shape, head_width)):
        yield rows.reshape(-1, 2, head_width // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
