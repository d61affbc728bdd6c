"""Opens DFlash and DSpark drafts stored as GGUF, whose tensor and key names depend on which engine converted them."""

from collections.abc import Mapping
from typing import NamedTuple

from engine.files.defects import Defect
from engine.files.drafts.block_file import CAUSAL, DFLASH_2_KEYS, BlockDraftFile
from engine.files.model_file import ModelFile


class Naming(NamedTuple):
    """How one engine's GGUF files of DFlash or DSpark drafts differ from Parkade's form.

    It gives their tensor names, their key names, how they number the target's layers that the draft reads, and whether
    by default a block's first row yields a draft token.
    """

    tensors: Mapping[str, str]  # Maps that converter's names to Parkade's, without `.weight` or `.bias`.
    key_prefix: str  # Follows the architecture's prefix in the keys that only drafts have.
    taps_key: str
    tap_shift: int = 0  # This is 1 if the file names a tap by the layer that it feeds, not the layer that produced it.
    sample_from_anchor: bool = False


# fmt: off
NAMINGS = {
    "dflash": Naming({"enc.output_norm": "hidden_norm"}, "", "target_layers", tap_shift=1),  # llama.cpp
    "qwen35-dflash-draft": Naming({  # Lucebox
        "dflash.fc": "fc", "dflash.hidden_norm": "hidden_norm", "dflash.dspark.confidence": "conf_proj",
        "dflash.dspark.markov.w1": "markov_w1", "dflash.dspark.markov.w2": "markov_w2",
    }, "dflash.", "target_layer_ids"),
    "dflash-draft": Naming({  # buun and BeeLlama
        "dflash_fc": "fc", "dflash_hidden_norm": "hidden_norm",
    }, "dflash.", "target_layer_ids"),
    "dspark": Naming({  # Prism
        "dspark.fc": "fc", "dspark.hidden_norm": "hidden_norm", "dspark.confidence_head": "conf_proj",
        "dspark.markov_head_a": "markov_w1", "dspark.markov_head_b": "markov_w2",
        "dspark.log_snr_fc1": "log_snr_fc1", "dspark.log_snr_fc2": "log_snr_fc2",
    }, "dspark.", "target_layers", sample_from_anchor=True),
}
# fmt: on


def from_gguf(file: ModelFile) -> BlockDraftFile:
    """Return a GGUF DFlash or DSpark draft with its converter's tensor and key names changed to Parkade's own."""
    architecture = file.text("general.architecture")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise Defect("its weights are rotated (prism.hadamard), which is not supported in a DFlash or DSpark draft")
    naming, prefix = NAMINGS[architecture], f"{architecture}."
    own = prefix + naming.key_prefix
    tensors = {_renamed(name, naming): tensor for name, tensor in file.tensors.items()}
    settings = {key.removeprefix(prefix): file.metadata[key] for key in file.metadata if key.startswith(prefix)}
    if architecture == "dflash-draft":  # This converter writes causal = false whatever the checkpoint says.
        settings[CAUSAL] = None
    mask_token = file.integer(f"{own}mask_token_id", file.integer("tokenizer.ggml.mask_token_id", None))
    if mask_token is None:
        raise Defect(f"it has neither {own}mask_token_id nor tokenizer.ggml.mask_token_id")
    taps = file.integers(own + naming.taps_key, None)
    is_dspark = naming.sample_from_anchor or (architecture == "dflash" and "markov_w1.weight" in tensors)
    settings |= {key: file.integer(own + key, None) for key in DFLASH_2_KEYS}
    settings |= {
        "block_size": file.integer(f"{own}block_size", None),
        "mask_token_id": mask_token,
        "log_snr_conditioning": file.flag(f"{own}log_snr_conditioning", None),
        "taps": None if taps is None else taps - naming.tap_shift,
        "sample_from_anchor": file.flag(f"{own}sample_from_anchor", is_dspark),
    }
    return BlockDraftFile(file.path, file.files, settings, tensors)


def _renamed(name: str, naming: Naming) -> str:
    stem, _, kind = name.rpartition(".") if name.endswith((".weight", ".bias")) else (name, "", "weight")
    return f"{naming.tensors.get(stem, stem)}.{kind}".replace("post_attention_norm", "ffn_norm")
