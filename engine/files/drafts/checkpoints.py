"""Opens DFlash and DSpark drafts stored as safetensors. No tensor needs permuting, so they are read unconverted."""

import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.files.blocks import BF16, F16, F32, I32, I64
from engine.files.convert import checkpoint
from engine.files.convert.config import Config, Dense
from engine.files.convert.rope import convert_rope
from engine.files.convert.safetensors import read_tensors
from engine.files.defects import Defect
from engine.files.drafts.block_file import CAUSAL, DFLASH_2_KEYS, WINDOW, WINDOWED_LAYERS, BlockDraftFile
from engine.files.header import Tensor

TYPES = {"F32": F32, "F16": F16, "BF16": BF16, "I32": I32, "I64": I64}
# fmt: off
NAMES = {
    "norm": "output_norm", "embed_tokens": "token_embd", "lm_head": "output", "confidence_head.proj": "conf_proj",
    "markov_head.markov_w1": "markov_w1", "markov_head.markov_w2": "markov_w2",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    "attention_conv.base_kernel": "attn_conv_base", "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base", "mlp_conv.kernel_projection": "ffn_conv_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
}
# fmt: on


class _Kind(msgspec.Struct):
    """The fields of config.json that identify a DFlash or DSpark draft."""

    architectures: list[str] | None = None
    dflash_config: dict[str, Any] | None = None
    transformer_layer_config: dict[str, Any] | None = None  # The `speculators` library keeps the layers' sizes here.


class _DraftConfig(msgspec.Struct):
    """The fields of config.json that are specific to DFlash and DSpark drafts."""

    mask_token_id: int
    block_size: int | None = None
    target_layer_ids: list[int] | None = None
    num_target_layers: int | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    is_causal: bool | None = None
    sample_from_anchor: bool | None = None
    aux_hidden_state_layer_ids: list[int] | None = None  # These name layers by their input, so each is 1 higher.

    @property
    def taps(self) -> NDArray[np.int64] | None:
        """The indices of the target's layers whose outputs the draft reads, or None if config.json does not say."""
        if self.target_layer_ids is not None:
            return np.array(self.target_layer_ids)
        return None if self.aux_hidden_state_layer_ids is None else np.array(self.aux_hidden_state_layer_ids) - 1


def is_block_draft(folder: Path) -> bool:
    """Whether the checkpoint is a DFlash or DSpark draft. Only config.json is read, so the weights may be absent."""
    names = checkpoint.read_json(folder, checkpoint.CONFIG, _Kind, optional=True).architectures or []
    return any("DFlash" in name or "DSpark" in name for name in names)


def from_checkpoint(folder: Path, weights: str | None = None) -> BlockDraftFile:
    """Open a DFlash or DSpark checkpoint. If `weights` names a safetensors file, only its tensors are used."""
    given = checkpoint.read_json(folder, checkpoint.CONFIG, dict[str, Any])
    with checkpoint.reading(checkpoint.CONFIG):
        kind = msgspec.convert(given, _Kind)
        # Config refuses this flag, and a draft's windows come from `layer_types` instead.
        given |= (kind.transformer_layer_config or {}) | (kind.dflash_config or {}) | {"use_sliding_window": False}
        config, draft_config = msgspec.convert(given, Config), msgspec.convert(given, _DraftConfig)
        rope = convert_rope(config, multimodal=False)
        if rope.divisors is not None:
            raise Defect("a draft cannot have llama3 rope scaling")
        windowed = [name == "sliding_attention" for name in draft_config.layer_types or ()]
        settings = config.metadata() | msgspec.convert(given, Dense).metadata() | rope.metadata
    is_dspark = any("DSpark" in name for name in kind.architectures or ())
    # A DSpark from the `speculators` library keeps DFlash's alignment.
    from_anchor = is_dspark and not (kind.transformer_layer_config or draft_config.aux_hidden_state_layer_ids)
    if draft_config.sample_from_anchor is not None:
        from_anchor = draft_config.sample_from_anchor
    settings |= {key: given.get(key) or None for key in DFLASH_2_KEYS}
    settings |= {
        "embedding_scale": given.get("input_embedding_scale"),
        "logit_scale": given.get("output_multiplier"),
        "final_logit_softcapping": given.get("final_logit_softcapping"),
        "block_count": config.num_hidden_layers,
        "block_size": draft_config.block_size,
        "mask_token_id": draft_config.mask_token_id,
        "taps": draft_config.taps,
        "target_depth": draft_config.num_target_layers,
        "sample_from_anchor": from_anchor,
        "d2t_has_offsets": True,
        WINDOW: draft_config.sliding_window if any(windowed) else None,
        WINDOWED_LAYERS: np.array(windowed) if any(windowed) else None,
        CAUSAL: draft_config.is_causal,
    }
    stored = read_tensors(folder, [weights] if weights else checkpoint.weight_files(folder))
    tensors = {
        _renamed(name): Tensor(name, TYPES[each.dtype], each.shape or (1,), each.offset, part)
        for part, (name, each) in enumerate(stored.items())
    }
    return BlockDraftFile(folder, [each.file for each in stored.values()], settings, tensors)


def _renamed(name: str) -> str:
    if not (found := re.fullmatch(r"(?:layers(\.\d+\.))?(.+?)(\.weight|\.bias)?", name)):
        return name
    layer, stem, kind = found.groups()
    return f"{f'blk{layer}' if layer else ''}{NAMES.get(stem, stem)}{kind or '.weight'}"
