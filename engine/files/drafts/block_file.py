"""Presents a DFlash or DSpark draft under one set of tensor and key names, whichever format it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine.errors import ModelFileError
from engine.files.blocks import I32, I64
from engine.files.header import Tensor
from engine.files.model_file import ModelFile
from engine.files.open_file import Readable

ARCHITECTURE = "dflash"
WINDOW, WINDOWED_LAYERS, CAUSAL = (f"attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "causal"))
DFLASH_2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


class BlockDraftFile(ModelFile):
    """A ModelFile for a DFlash or DSpark draft, with its tensors and keys renamed to one standard form.

    Layers' tensors have Qwen3's GGUF names, and keys start with `dflash.`. Besides the usual keys, it may have
    `block_size`, `mask_token_id`, `taps` (the target's layers whose outputs it reads), `target_depth` (the target's
    number of layers) and `sample_from_anchor` (whether a block's first row yields a draft token too). DFlash 2 adds
    DFLASH_2_KEYS. With a reduced vocabulary, `d2t_has_offsets` says that `d2t` holds each token minus its index.
    """

    def __init__(
        self, path: Path, files: Sequence[Readable], settings: Mapping[str, object], tensors: Mapping[str, Tensor]
    ) -> None:
        """Wrap files that are already open.

        The keys of `settings` have no architecture prefix. A value of None means that the file did not give it.
        """
        self.path, self.files, self._settings = path, list(files), settings
        self.metadata = {f"{ARCHITECTURE}.{key}": value for key, value in settings.items() if value is not None}
        self.tensors = {
            name: replace(
                tensor, name=name, shape=(1, *tensor.shape)[-2:] if name == "conf_proj.weight" else tensor.shape
            )
            for name, tensor in tensors.items()
        }

    def overridden(self, rope_base: float | None, window_tokens: int | None) -> Self:
        """Return a copy of the draft with the user's rope base and sliding window, where those are given.

        Some converters wrote the wrong base and no window. If no layer had a window, all layers but the last get it.
        """
        changes: dict[str, object] = {"rope.freq_base": rope_base} if rope_base else {}
        if window_tokens is not None:
            changes[WINDOW] = window_tokens
            layers = min(self.integer(f"{ARCHITECTURE}.block_count"), len(self.tensors))
            if not any(self.mask_of(layer)[0] for layer in range(layers)):
                changes[WINDOWED_LAYERS] = np.arange(layers) < layers - 1
        return type(self)(self.path, self.files, {**self._settings, **changes}, self.tensors)

    def target_tokens(self, vocabulary: int) -> NDArray[np.int64] | None:
        """Read the target's token for each row of the draft's own output head, or return None if it has no `d2t`.

        Raises ModelFileError unless they are distinct tokens of a target that has `vocabulary` of them.
        """
        if not (table := self.tensors.get("d2t.weight")):
            return None
        if table.type not in (I32, I64) or len(table.shape) != 1 or not 0 < table.shape[0] <= vocabulary:
            found = f"{table.type.name} of shape {list(table.shape)}"
            raise ModelFileError(self.path, f"tensor d2t is {found}, but must be 1 to {vocabulary} integers")
        [raw] = self.row_slices(table)
        tokens: NDArray[np.int64] = raw.view(f"<i{table.type.block_bytes}")[0].astype(np.int64)
        if self.flag(f"{ARCHITECTURE}.d2t_has_offsets", False):
            tokens += np.arange(len(tokens))
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ModelFileError(self.path, f"tensor d2t has a token that is not from 0 to {vocabulary - 1}")
        if np.bincount(tokens).max() > 1:
            raise ModelFileError(self.path, "tensor d2t has the same token twice")
        return tokens

    def mask_of(self, layer: int) -> tuple[int, bool]:
        """Return a layer's sliding window in tokens (0 for none), and whether it is bidirectional within a draft block.

        Unless the file says otherwise, layers with a window are causal and the others are bidirectional.
        """
        windowed = self.metadata.get(f"{ARCHITECTURE}.{WINDOWED_LAYERS}", np.ones(layer + 1, bool))
        if not isinstance(windowed, np.ndarray) or windowed.dtype.kind not in "biu" or layer >= len(windowed):
            raise ModelFileError(self.path, "it does not say, for each layer, whether that has a window")
        window_tokens = max(self.integer(f"{ARCHITECTURE}.{WINDOW}", 0), 0) if windowed[layer] else 0
        return window_tokens, not self.flag(f"{ARCHITECTURE}.{CAUSAL}", window_tokens > 0)
