"""Grouped-query attention over paged keys and values."""

from dataclasses import dataclass
from typing import Self

from engine.models.layers import Linear, head_dim_of
from engine.models.parts import Parts
from engine.programs.builder import Builder
from engine.programs.operands import MAX_HEAD_DIM, PagedKV, Rows


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    kv: PagedKV

    @classmethod
    def take(cls, parts: Parts, block: str, width: int) -> Self:
        heads, head_dim = parts.size("attention.head_count"), head_dim_of(parts)
        kv_heads = parts.size("attention.head_count_kv", heads)
        parts.require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads evenly")
        parts.require(head_dim <= MAX_HEAD_DIM, f"heads of {head_dim} values are over the limit of {MAX_HEAD_DIM}")

        rows_of = {"attn_q": heads * head_dim, "attn_k": kv_heads * head_dim, "attn_v": kv_heads * head_dim}
        query, key, value = Linear.take_siblings(parts, block, "attn_qkv", rows_of, width)
        output = Linear.take(parts, f"{block}.attn_output", width, heads * head_dim)
        return cls(query, key, value, output, parts.paged_kv(kv_heads, head_dim))

    def __call__(self, step: Builder, x: Rows, angles: Rows, add_to: Rows) -> None:
        queries, keys, values = self.query(step, x), self.key(step, x), self.value(step, x)
        step.rotate(queries, angles, self.kv.head_dim)
        step.rotate(keys, angles, self.kv.head_dim)
        self.output(step, step.attend(queries, keys, values, self.kv, scale=self.kv.head_dim**-0.5), add_to)
