"""Llama, and the models that share its shape: Mistral, SmolLM, TinyLlama."""

from engine.models.layers import Attention, Decoder, GatedMLP, Layer, Linear, RMSNorm
from engine.models.parts import Parts
from engine.models.rope import Rope
from engine.programs.operands import MAX_HEAD_DIM


def llama(parts: Parts) -> Decoder:
    parts.require(not parts.file.integer("llama.expert_count", 0), "a llama with experts (Mixtral) is not supported")
    width, heads = parts.size("embedding_length"), parts.size("attention.head_count")
    kv_heads = parts.size("attention.head_count_kv", heads)
    head_dim = parts.size("attention.key_length", width // heads)
    parts.require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads evenly")
    parts.require(head_dim <= MAX_HEAD_DIM, f"heads of {head_dim} values are over the limit of {MAX_HEAD_DIM}")

    def layer(block: str) -> Layer:
        parts.next_group()
        return Layer(
            RMSNorm.take(parts, f"{block}.attn_norm", width),
            Attention.take(parts, block, width, heads, kv_heads, head_dim),
            RMSNorm.take(parts, f"{block}.ffn_norm", width),
            GatedMLP.take(parts, block, width, parts.size("feed_forward_length")),
        )

    embedding = parts.matrix("token_embd.weight", None, width)
    rope = Rope.take(parts, head_dim)
    layers = [layer(f"blk.{index}") for index in range(parts.size("block_count"))]
    parts.next_group()
    output_norm = RMSNorm.take(parts, "output_norm", width)
    output = Linear.take(parts, "output", embedding.rows, width) if parts.has("output.weight") else Linear(embedding)
    return Decoder(embedding, rope, layers, output_norm, output)
