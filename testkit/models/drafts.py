"""Writes DFlash and DSpark drafts, both as their authors' checkpoints and as GGUF files in each converter's naming."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from engine.files.blocks import I64
from testkit.models.blueprints import random_floats
from testkit.models.llama import VOCAB_SIZE, write_gguf

# Every size but the width and the vocabulary differs from the tiny targets'.
TINY = {
    "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "vocab_size": VOCAB_SIZE, "hidden_size": 64,
    "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "head_dim": 64, "rms_norm_eps": 1e-6, "rope_theta": 5e4, "block_size": 8, "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {"mask_token_id": 256, "target_layer_ids": [0, 1]},
}  # fmt: skip
DSPARK = {"architectures": ["Qwen3DSparkModel"], "block_size": 5, "markov_rank": 32, "layer_types": None}
DFLASH2_SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 16}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": TINY["dflash_config"] | DFLASH2_SIZES,
}  # fmt: skip
REDUCED = {"draft_vocab_size": 100}
QWEN36_27B = TINY | {
    "vocab_size": 248_320, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 5,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e7, "block_size": 16,
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"], "sliding_window": 2048, "num_target_layers": 64,
    "dflash_config": {"mask_token_id": 248_070, "target_layer_ids": [1, 16, 31, 46, 61]},
}  # fmt: skip
QWEN38_27B_DFLASH2 = QWEN36_27B | {
    "architectures": ["DFlash2DraftModel"], "block_size": 8, "layer_types": ["sliding_attention"] * 5,
    "is_causal": False, "dflash_config": {
        "mask_token_id": 248_070, "target_layer_ids": [5, 19, 33, 47, 61],
        "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16,
    },
}  # fmt: skip
BONSAI_27B = QWEN36_27B | DSPARK | {
    "intermediate_size": 5120, "num_hidden_layers": 6, "num_attention_heads": 40, "num_key_value_heads": 4,
    "block_size": 4, "markov_rank": 256, "noise": True,
}  # fmt: skip

LAYER_NAMES = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base", "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base", "mlp_conv.kernel_projection": "ffn_conv_proj",
}  # fmt: skip
COMMON_NAMES = {
    "norm": "output_norm", "lm_head": "output", "candidate_selector.hidden_projection": "selector_hidden",
    **{f"candidate_selector.{name}_codebook": f"selector_{name}" for name in ("predecessor", "successor")},
}  # fmt: skip
SPECIAL = ("fc", "hidden_norm", "markov_head.markov_w1", "markov_head.markov_w2", "confidence_head.proj")
NAMINGS = {  # Each architecture's names for SPECIAL, and the prefix of its own keys.
    "dflash": (("fc", "enc.output_norm", "markov_w1", "markov_w2", "conf_proj"), ""),
    "qwen35-dflash-draft": (
        (
            "dflash.fc",
            "dflash.hidden_norm",
            *(f"dflash.dspark.{name}" for name in ("markov.w1", "markov.w2", "confidence")),
        ),
        "dflash.",
    ),
    "dflash-draft": (("dflash_fc", "dflash_hidden_norm"), "dflash."),
    "dspark": (
        tuple(f"dspark.{name}" for name in ("fc", "hidden_norm", "markov_head_a", "markov_head_b", "confidence_head")),
        "dspark.",
    ),
}


def shapes_of(config):
    width, dim, ffn = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries), "self_attn.q_norm": (dim,), "self_attn.k_norm": (dim,),
        "mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width), "mlp.down_proj": (width, ffn),
    }  # fmt: skip
    own, vocabulary = config["dflash_config"], config["vocab_size"]
    shapes = {"fc": (width, len(own["target_layer_ids"]) * width), "hidden_norm": (width,), "norm": (width,)}
    if taps := own.get("conv_kernel_size"):
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, taps, width)
            layer[f"{name}.kernel_projection"] = (2 * taps * width // own["conv_group_size"], width)
    if rank := own.get("selector_rank"):
        shapes |= {f"candidate_selector.{name}_codebook": (vocabulary, rank) for name in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection"] = (rank, width)
    if (logits := config.get("draft_vocab_size", vocabulary)) < vocabulary:
        shapes["lm_head"] = (logits, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    biases = {}
    if rank := config.get("markov_rank"):
        shapes |= {"markov_head.markov_w1": (vocabulary, rank), "markov_head.markov_w2": (logits, rank)}
        shapes["confidence_head.proj"], biases["confidence_head.proj"] = (1, width + rank), (1,)
    if config.get("noise"):  # Only Prism's GGUF files have it.
        shapes |= {"dspark.log_snr_fc1": (width, 128), "dspark.log_snr_fc2": (width, width)}
        biases |= {"dspark.log_snr_fc1": (width,), "dspark.log_snr_fc2": (width,)}
    weights = {name if name.endswith(("_kernel", "_codebook")) else f"{name}.weight": shapes[name] for name in shapes}
    return weights | {f"{name}.bias": shape for name, shape in biases.items()}


def random_draft(config):
    rng = np.random.default_rng(1)
    weights = {name: random_floats(name, shape, rng) for name, shape in shapes_of(config).items()}
    for name in weights:  # Large enough that the convolutions' base and the selector each change the result.
        weights[name] *= 3 if name.endswith(("_kernel", "_codebook")) else 1
    if "lm_head.weight" in weights:  # A checkpoint's table has each token minus its index.
        kept = np.sort(rng.permutation(config["vocab_size"])[: config["draft_vocab_size"]])
        weights |= {"d2t": kept - np.arange(len(kept)), "t2d": np.isin(np.arange(config["vocab_size"]), kept)}
    return weights


def write_checkpoint(folder, config, weights=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights or random_draft(config), folder / "model.safetensors")
    return folder


def write_sparse_checkpoint(folder, config):
    """In BF16, with no weights behind the header."""
    table, end = {}, 0
    for name, shape in shapes_of(config).items():
        table[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * int(np.prod(shape))]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        header = json.dumps(table).encode()
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + end)
    return folder


def gguf_name(name, architecture):
    stem, _, kind = name.rpartition(".") if name.endswith((".weight", ".bias")) else (name, "", "weight")
    if found := re.fullmatch(r"layers\.(\d+)\.(.+)", stem):
        part = LAYER_NAMES[found[2]]
        part = "post_attention_norm" if (part, architecture) == ("ffn_norm", "dflash-draft") else part
        return f"blk.{found[1]}.{part}" if part.endswith("_base") else f"blk.{found[1]}.{part}.{kind}"
    stem = (dict(zip(SPECIAL, NAMINGS[architecture][0], strict=False)) | COMMON_NAMES).get(stem, stem)
    return stem if ".markov." in stem or stem == "d2t" else f"{stem}.{kind}"


def gguf_metadata(config, architecture):
    own, taps = NAMINGS[architecture][1], config["dflash_config"]["target_layer_ids"]
    settings = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_parameters", config)["rope_theta"],
        f"{own}block_size": config["block_size"],
        **{own + key: config["dflash_config"].get(key) for key in DFLASH2_SIZES},
    }
    if "sliding_attention" in (config.get("layer_types") or ()):
        settings["attention.sliding_window"] = config["sliding_window"]
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    mask = {f"{architecture}.{own}mask_token_id": config["dflash_config"]["mask_token_id"]}
    if architecture == "dflash":
        settings |= {"target_layers": [tap + 1 for tap in taps], "attention.causal": config.get("is_causal")}
        mask = {"tokenizer.ggml.mask_token_id": config["dflash_config"]["mask_token_id"]}
    else:
        settings[f"{own}{'target_layers' if architecture == 'dspark' else 'target_layer_ids'}"] = taps
    if architecture == "dflash-draft":
        settings["attention.causal"] = False
    prefixed = {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    return {"general.architecture": architecture, **prefixed, **mask}


def write_draft_gguf(path, config, architecture, weights=None, metadata=None):
    weights = weights or random_draft(config)
    tensors = {gguf_name(name, architecture): value for name, value in weights.items() if name != "t2d"}
    if "d2t" in weights:
        tensors["d2t"] = (weights["d2t"] + np.arange(len(weights["d2t"]))).view(np.uint8), I64
    return write_gguf(path, gguf_metadata(config, architecture) | (metadata or {}), tensors)
