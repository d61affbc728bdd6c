"""Converts an operation to the flat C struct that the kernels read, which is the same on the CPU and on CUDA."""

import ctypes
from ctypes import c_float, c_int32, c_int64
from enum import IntEnum
from typing import assert_never

from engine.programs import deepseek_ops, dflash_ops, ops
from engine.programs.operands import Extent, Format, PagedKV, PagedVectors, Rows, Weight
from engine.programs.program import Program

ABSENT, SCRATCH_LEASE, FIRST_WEIGHT_LEASE = -1, 0, 1
NO_WINDOW_TOKENS = 2**31 - 1
OPERANDS = ("x", "other", "third", "weight", "out", "blocks", "bias", "scales")


class Kind(IntEnum):
    """Identifies an operation's kernel. The values match Kind in cpu/native/program.h."""

    EMBED, ANGLES, NORM, QUANTISE, MATMUL, ROPE, STORE_KV, ATTEND, SWIGLU, SELECT, SAMPLE = range(11)
    NORM_ROPE, GATE_HEADS, GATED_NORM, CONVOLVE, DELTA_RULE, ROUTE, DISPATCH, EXPERT_PRODUCT, MIX, TOP_K = range(11, 21)
    NORM_GROUPS, SCALE, SOFT_CAP, GATHER, GLU, HADAMARD = range(21, 27)
    SLICE, CONCATENATE, PROJECT_STREAMS, COLLAPSE_STREAMS, UPDATE_STREAMS, ROUTE_BY_SOFTPLUS = range(27, 33)
    STORE_VECTORS, COMPRESS, STORE_ENTRIES, SELECT_ENTRIES, ATTEND_VECTORS, CODE_TILES = range(33, 39)
    LAYER_NORM, ACTIVATE, INSERT_IMAGES, CLAMP = range(39, 43)
    CONVOLVE_BLOCK, MAP_TOKENS, SCORE_PAIRS, MASKED_MATMUL = range(43, 47)


class Operand(ctypes.Structure):
    """An operand's location, as the kernels read it: a buffer's index in `lease`, and an `offset` into it in bytes.

    Index 0 is the scratch, 1 + n is weight group n, and -1 (ABSENT) means that there is no such operand.
    """

    _fields_ = (("lease", c_int64), ("offset", c_int64))


class Op(ctypes.Structure):
    """One operation as a flat C struct for the kernels: its kind, sizes, settings and the locations of its operands.

    The fields are explained in cpu/native/program.h.
    """

    _fields_ = (
        *((name, c_int32) for name in ("kind", "order", "on_outputs", "accumulate", "type", "terms")),
        *((name, c_int32) for name in ("x_width", "out_width", "kv_heads", "head_dim")),
        *((name, c_int32) for name in ("key_bits", "value_bits", "window_tokens")),
        ("scalar", c_float),
        ("kv_offset", c_int64),
        ("recurrent_offset", c_int64),
        *((name, c_int32) for name in ("rope_dim", "taps", "experts", "experts_used", "expert_rows", "sees_ahead")),
        *((name, c_int32) for name in ("page_table", "tokens_per_entry", "variant")),
        ("second_scalar", c_float),
        *((name, c_int32) for name in ("entry_offset", "kept_entries", "first_column", "iterations")),
        *((name, c_int32) for name in ("page_tokens", "tail_tokens", "tail_table", "tail_offset")),
        *((name, Operand) for name in OPERANDS),
    )


_ABSENT_OP = bytes(Op(**dict.fromkeys(OPERANDS, Operand(ABSENT, 0))))


def absent() -> Op:
    """Return a new kernel operation struct in which every operand is marked absent, and every other field is zero."""
    return Op.from_buffer_copy(_ABSENT_OP)


def record(program: Program, op: ops.Op) -> Op:
    """Return the C struct that the kernels read for an operation, with its scratch at the offsets in `program`."""

    def place(operand: Rows | Weight | None) -> Operand:
        if operand is None:
            return Operand(ABSENT, 0)
        if isinstance(operand, Rows):
            return Operand(SCRATCH_LEASE, program.offsets[operand])
        return Operand(FIRST_WEIGHT_LEASE + operand.group, operand.offset)

    def make(
        kind: Kind,
        x: Rows | None = None,
        other: Rows | Weight | None = None,
        weight: Weight | None = None,
        kv: PagedKV | None = None,
        **settings: object,
    ) -> Op:
        made = absent()
        made.kind, made.x, made.other, made.weight = kind, place(x), place(other), place(weight)
        if x:
            made.x_width = x.width
        if isinstance(op.out, Rows):
            made.out, made.out_width, made.on_outputs = place(op.out), op.out.width, op.out.extent is Extent.OUTPUTS
        if kv:
            made.kv_heads, made.head_dim, made.kv_offset = kv.heads, kv.head_dim, kv.offset
            made.key_bits, made.value_bits = kv.kv_config.keys.bits, kv.kv_config.values.bits
            made.window_tokens = kv.kv_config.window_tokens or NO_WINDOW_TOKENS
            made.sees_ahead, made.page_table = kv.kv_config.sees_ahead, kv.kind.table
            made.page_tokens, made.variant = kv.kind.page_tokens, kv.kv_config.is_kvarn
        if kv and kv.tail:
            made.tail_table, made.tail_offset = kv.tail.kind.table, kv.tail.offset
            made.tail_tokens = kv.kv_config.tail_tokens
        for name, value in settings.items():
            setattr(made, name, value)
        return made

    def by_choice(made: Op, plan: Rows, out: Rows) -> Op:
        """Complete and return `made`, the struct of an operation that writes a row for each expert that a token chose.

        `plan`, the scratch that assigns rows to experts, becomes its `third` operand, and `out_width` becomes the width
        for one expert. A quantised result goes to `blocks` instead of `out`.
        """
        made.third, made.experts_used, made.out_width = place(plan), plan.width, out.width // plan.width
        if out.format is Format.BLOCKS:
            made.blocks, made.out = place(out), place(None)
        return made

    def with_caches(made: Op, *caches: PagedVectors | None) -> Op:
        """Complete and return `made` with the places of a window's vectors and of compressed entries."""
        for cache in filter(None, caches):
            made.head_dim = cache.width
            if cache.tokens_per_entry == 1:
                made.kv_offset, made.page_table = cache.offset, cache.kind.table
            else:
                assert (cache.kind.table, cache.kind.page_tokens) == (0, deepseek_ops.ENTRY_PAGE_TOKENS)
                made.entry_offset, made.tokens_per_entry = cache.offset, cache.tokens_per_entry
        return made

    def with_connection(made: Op, op: deepseek_ops.CollapseStreams | deepseek_ops.UpdateStreams) -> Op:
        """Complete and return `made` with a hyper-connection's weights. `taps` is its number of outputs."""
        made.other, made.scales, made.bias, made.taps = place(op.sums), place(op.scales), place(op.base), op.base.length
        made.scalar, made.second_scalar = op.epsilon, op.floor
        return made

    def with_history(made: Op, op: deepseek_ops.Compress | deepseek_ops.StoreEntries) -> Op:
        """Complete and return `made` with a compressor's history. `taps` is its number of tokens."""
        made.recurrent_offset, made.taps = op.history.offset, op.history.length // (2 * op.values.width)
        return made

    match op:
        case ops.Embed():
            lookup = {"variant": op.lookup, "kept_entries": op.table.rows}
            return make(Kind.EMBED, None, None, op.table, None, type=op.table.type.gguf_id, **lookup)
        case ops.Angles():
            growth = {"second_scalar": op.temperature, "window_tokens": op.temperature_tokens}
            grid = {"taps": op.row_pairs, "iterations": op.column_pairs}
            return make(Kind.ANGLES, None, op.divisors, op.frequencies, None, scalar=op.magnitude, **growth, **grid)
        case ops.InsertImages():
            return make(Kind.INSERT_IMAGES, op.x)
        case ops.Clamp():
            return make(Kind.CLAMP, op.x, scalar=op.low, second_scalar=op.high)
        case ops.NormGroups():
            sizes = {"head_dim": op.group_width, "accumulate": op.accumulate}
            return make(Kind.NORM_GROUPS, op.x, None, op.weight, None, scalar=op.epsilon, **sizes)
        case ops.Scale():
            return make(
                Kind.SCALE, op.x, weight=op.weight, scalar=op.factor, accumulate=op.accumulate, bias=place(op.bias)
            )
        case ops.Hadamard():
            sizes = {"head_dim": op.block_width, "variant": op.is_inverse}
            return make(Kind.HADAMARD, op.x, None, op.signs, None, scalar=op.block_width**-0.5, **sizes)
        case ops.SoftCap():
            return make(Kind.SOFT_CAP, scalar=op.cap)
        case ops.Gather():
            return make(Kind.GATHER, op.x, weight=op.columns, bias=place(op.bias))
        case ops.GLU():
            return make(Kind.GLU, op.up, variant=op.activation.function, second_scalar=op.activation.limit)
        case ops.Norm():
            return make(Kind.NORM, op.x, weight=op.weight, scalar=op.epsilon)
        case ops.LayerNorm():
            return make(Kind.LAYER_NORM, op.x, weight=op.weight, scalar=op.epsilon, bias=place(op.bias))
        case ops.Activate():
            return make(Kind.ACTIVATE, variant=op.function)
        case ops.Quantise():
            return make(Kind.QUANTISE, op.x, blocks=place(op.out), terms=op.out.terms)
        case ops.MatMul():
            type_id, terms = op.weight.type.gguf_id, op.x.terms
            return make(Kind.MATMUL, op.x, op.bias, op.weight, type=type_id, terms=terms, accumulate=op.accumulate)
        case ops.MaskedMatMul():
            return make(Kind.MASKED_MATMUL, op.x, op.bias, op.weight, type=op.weight.type.gguf_id, terms=1)
        case ops.Rope():
            return make(Kind.ROPE, op.angles, head_dim=op.head_dim)
        case ops.StoreKV():
            return make(Kind.STORE_KV, op.keys, op.values, kv=op.out)
        case ops.CodeTiles():
            return make(Kind.CODE_TILES, kv=op.out)
        case ops.Attend():
            return make(Kind.ATTEND, op.queries, weight=op.sinks, kv=op.kv, scalar=op.scale)
        case ops.SwiGLU():
            return make(Kind.SWIGLU, op.up, op.share)
        case ops.Select():
            return make(Kind.SELECT, op.x)
        case ops.Sample():
            return make(Kind.SAMPLE, op.logits, op.work)
        case ops.TopK():
            return make(Kind.TOP_K, op.logits)
        case ops.NormRope():
            sizes = {"head_dim": op.head_dim, "rope_dim": op.angles.width}
            return make(Kind.NORM_ROPE, op.x, op.angles, op.weight, None, scalar=op.epsilon, **sizes)
        case ops.GateHeads():
            return make(Kind.GATE_HEADS, op.x, head_dim=op.head_dim)
        case ops.GatedNorm():
            return make(Kind.GATED_NORM, op.gates, weight=op.weight, scalar=op.epsilon, head_dim=op.weight.length)
        case ops.Convolve():
            return make(Kind.CONVOLVE, op.x, weight=op.taps, taps=op.taps.columns, recurrent_offset=op.history.offset)
        case ops.DeltaRule():
            sizes = {"kv_heads": op.key_heads, "head_dim": op.head_dim, "recurrent_offset": op.memory.offset}
            return make(
                Kind.DELTA_RULE, op.x, op.betas, op.rates, None, third=place(op.alphas), variant=op.is_grouped, **sizes
            )
        case ops.Route():
            return make(Kind.ROUTE, op.scores)
        case ops.Dispatch():
            made = make(Kind.DISPATCH, op.x, op.choices, experts=op.experts)
            if op.first_cached_group is not None:
                made.weight = Operand(FIRST_WEIGHT_LEASE + op.first_cached_group, 0)
            return by_choice(made, op.plan, op.out)
        case ops.ExpertProduct():
            weight = op.weight
            made = make(Kind.EXPERT_PRODUCT, op.x, op.gate, weight, type=weight.type.gguf_id, x_width=weight.columns)
            made.experts, made.terms = op.experts, not weight.type.is_float
            made.expert_rows = 0 if op.is_cached else weight.rows // op.experts
            made.weight.offset += op.first_row * weight.type.row_bytes(weight.columns)
            made.variant, made.second_scalar = op.activation
            made.bias, made.scales = place(op.bias), place(op.scales)
            return by_choice(made, op.plan, op.out)
        case ops.Mix():
            sizes = {"experts_used": op.plan.width, "accumulate": op.accumulate}
            return make(Kind.MIX, op.x, op.choices, None, None, third=place(op.plan), **sizes)
        case dflash_ops.ConvolveBlock():
            made = make(Kind.CONVOLVE_BLOCK, op.x, op.deltas, op.base, variant=op.side, accumulate=op.accumulate)
            made.taps, made.head_dim = op.taps, op.group_width
            return made
        case dflash_ops.MapTokens():
            return make(Kind.MAP_TOKENS, op.candidates, weight=op.table)
        case dflash_ops.EmbedCandidates():
            variant = ops.Lookup.PARENTS_CANDIDATE if op.of_parent else ops.Lookup.CANDIDATE
            return make(Kind.EMBED, op.candidates, weight=op.table, type=op.table.type.gguf_id, variant=variant)
        case dflash_ops.ScorePairs():
            made = make(Kind.SCORE_PAIRS, op.candidates, op.gate, head_dim=op.gate.width)
            made.third, made.scales = place(op.predecessors), place(op.successors)
            return made
        case deepseek_ops.Slice():
            made = make(Kind.SLICE, op.x, first_column=op.first_column)
            if op.out.format is Format.BLOCKS:
                made.blocks, made.out, made.terms = place(op.out), place(None), 1
            return made
        case deepseek_ops.Concatenate():
            return make(Kind.CONCATENATE, op.first, op.second, third=place(op.third), bias=place(op.fourth))
        case deepseek_ops.ProjectStreams():
            return make(Kind.PROJECT_STREAMS, op.streams, weight=op.weight)
        case deepseek_ops.CollapseStreams():
            return with_connection(make(Kind.COLLAPSE_STREAMS, op.streams), op)
        case deepseek_ops.UpdateStreams():
            return with_connection(make(Kind.UPDATE_STREAMS, op.x, iterations=op.iterations), op)
        case deepseek_ops.RouteBySoftplus():
            return make(Kind.ROUTE_BY_SOFTPLUS, op.scores, weight=op.table, bias=place(op.bias), scalar=op.scale)
        case deepseek_ops.StoreVectors():
            made = make(Kind.STORE_VECTORS, op.x, op.angles, op.weight, scalar=op.epsilon, rope_dim=op.angles.width)
            return with_caches(made, op.out)
        case deepseek_ops.Compress():
            made = make(Kind.COMPRESS, op.values, op.gates, op.weight, scalar=op.epsilon, head_dim=op.out.width)
            made.bias, made.tokens_per_entry = place(op.position_bias), op.group_tokens
            made.scales, made.rope_dim = place(op.frequencies), 2 * op.frequencies.length
            return with_history(made, op)
        case deepseek_ops.StoreEntries():
            made = make(Kind.STORE_ENTRIES, op.values, op.gates, scales=place(op.entries))
            return with_history(with_caches(made, op.out), op)
        case deepseek_ops.SelectEntries():
            made = make(Kind.SELECT_ENTRIES, op.queries, op.angles, rope_dim=op.angles.width)
            made.third, made.scales = place(op.weights), place(op.new_keys)
            return with_caches(made, op.keys)
        case deepseek_ops.AttendVectors():
            made = make(Kind.ATTEND_VECTORS, None, op.angles, op.sinks, scalar=op.epsilon, rope_dim=op.angles.width)
            made.window_tokens, made.sees_ahead, made.scales = op.window_tokens, op.sees_ahead, place(op.new_entries)
            made.third, made.kept_entries = place(op.selection), op.selection.width if op.selection else 0
            return with_caches(made, op.window, op.entries)
        case _:
            assert_never(op)
