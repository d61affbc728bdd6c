"""Logits from the two outside engines, in f32."""

import numpy as np
import torch
import transformers

from benchmarks.peer import Peer, loaded

TOKENS = np.random.default_rng(0).integers(0, 256, 96).tolist()


class F16Cache(transformers.DynamicCache):
    """Keys and values rounded as Parkade's pages round them."""

    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


def transformers_logits(source, tokens=TOKENS, *, f16_cache=False):
    sees = hasattr(transformers.AutoConfig.from_pretrained(source), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(source, dtype=torch.float32)
    cache = F16Cache(config=model.config) if f16_cache else None
    with torch.no_grad():
        return model(torch.tensor([tokens]), cache=cache).logits[0].numpy()


def llama_cpp_logits(path, tokens=TOKENS):
    with loaded(path) as model, Peer(model, 1, flash_attention=False, f32_cache=True) as peer:
        return peer.logits(tokens, len(tokens))
