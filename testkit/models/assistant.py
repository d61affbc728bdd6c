"""Writes Gemma 4's assistant, for the tiny targets of `families.py`, with the names of llama.cpp's converter."""

from dataclasses import replace

import numpy as np

from testkit.models.families import FAMILIES
from testkit.models.llama import write_gguf
from testkit.models.qwen import random_weights

ARCHITECTURE = "gemma4-assistant"


def write_assistant(path, target_width=64, **dimensions):
    blueprint = replace(FAMILIES["gemma4"], architecture=ARCHITECTURE, width=32, shared_layers=3, **dimensions)
    weights, rng, width = random_weights(blueprint), np.random.default_rng(1), blueprint.width
    weights |= {name: value / np.float32(value.size**0.5) for name, value in weights.items() if "q_norm" in name}
    for name, shape in {"pre": (width, 2 * target_width), "post": (target_width, width)}.items():
        weights[f"nextn.{name}_projection.weight"] = rng.standard_normal(shape, np.float32) * shape[1] ** -0.5
    own = {"embedding_length_out": target_width, "nextn_predict_layers": blueprint.layers}
    metadata = blueprint.metadata() | {f"{ARCHITECTURE}.{key}": value for key, value in own.items()}
    return write_gguf(path, metadata, weights)
