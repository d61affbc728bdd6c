"""Defines the Builder, which a model's layers call to record their operations."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from engine.programs import ops
from engine.programs.activations import SILU, Activation, Ungated
from engine.programs.operands import Extent, Format, Matrix, PagedKV, Recurrent, Rows, Stack, Vector


class Builder:
    """Records a program's operations in `ops`, without computing anything.

    Most methods append the operation of the same name (see ops.py), and return the scratch that will hold its result.
    `rope`, `swiglu`, `glu`, `activate`, `soft_cap`, `gate_heads` and `gated_norm` change their first argument in place.
    """

    def __init__(self, image_rows: Rows | None = None) -> None:
        """`image_rows` is the scratch to which the host writes images' embeddings, in a model that reads them."""
        self._image_rows = image_rows
        self.ops: list[ops.Op] = []
        self._quantised: dict[Rows, Rows] = {}  # Lets matmuls with the same input share one quantised copy.
        self._shared: dict[Rows | None, dict[Hashable, Rows]] = {}  # The results of `once`, by source and key.

    def once(self, key: Hashable, record: Callable[[], Rows], source: Rows | None = None) -> Rows:
        """Return the result of `record`, which is called only the first time that a layer asks for `key`.

        Layers share a value this way, such as rope's angles. None of them may change it in place. A value that is
        computed from the rows `source` is shared only until they are next written.
        """
        shared = self._shared.setdefault(source, {})
        if key not in shared:
            shared[key] = record()
        return shared[key]

    def shared(self, key: Hashable) -> Rows:
        """Return the value that an earlier call of `once` recorded for `key`, with no source."""
        return self._shared[None][key]

    def embed(self, table: Matrix, lookup: ops.Lookup = ops.Lookup.TOKEN) -> Rows:
        return self.record(ops.Embed(table, Rows(Extent.ROWS, table.columns), lookup))

    def insert_images(self, x: Rows) -> Rows:
        """Record replacing the embeddings x of images' placeholder tokens in place, if the model reads images."""
        return self.record(ops.InsertImages(self._image_rows, x)) if self._image_rows else x

    def angles(
        self,
        frequencies: Vector,
        divisors: Vector | None,
        magnitude: float,
        temperature: float = 0.0,
        temperature_tokens: int = 1,
        grid_pairs: tuple[int, int] = (0, 0),
    ) -> Rows:
        out = Rows(Extent.ROWS, 2 * frequencies.length)
        return self.record(
            ops.Angles(frequencies, divisors, magnitude, out, temperature, temperature_tokens, *grid_pairs)
        )

    def norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows:
        return self.record(ops.Norm(x, weight, epsilon, replace(x)))

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector | None, epsilon: float) -> Rows:
        return self.record(ops.LayerNorm(x, weight, bias, epsilon, replace(x)))

    def norm_groups(
        self, x: Rows, weight: Vector | None, epsilon: float, group_width: int, add_to: Rows | None = None
    ) -> Rows:
        return self.record(ops.NormGroups(x, weight, epsilon, group_width, add_to is not None, add_to or replace(x)))

    def scale(
        self,
        x: Rows,
        factor: float = 1.0,
        weight: Vector | None = None,
        add_to: Rows | None = None,
        bias: Vector | None = None,
    ) -> Rows:
        """Record x times `factor` and the one value of `weight`, plus `bias`: in place, unless added to `add_to`."""
        return self.record(ops.Scale(x, factor, weight, add_to is not None, add_to or x, bias))

    def hadamard(self, x: Rows, signs: Vector, block_width: int, *, is_inverse: bool = False) -> Rows:
        return self.record(ops.Hadamard(x, signs, block_width, is_inverse, replace(x)))

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        return self.record(ops.SoftCap(cap, x))

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return self.record(ops.Clamp(x, low, high, replace(x)))

    def gather(self, x: Rows, columns: Vector, bias: Vector | None = None) -> Rows:
        return self.record(ops.Gather(x, columns, bias, replace(x, width=columns.length)))

    def input_for(self, weight: Matrix, x: Rows, terms: int = 1) -> Rows:
        """Return x as a matmul needs it: unchanged for a float weight, or else quantised to `terms` bytes a value.

        Unless x already has such a copy, a Quantise is inserted straight after the operation that writes x, so that a
        backend can fuse the two.
        """
        if weight.type.is_float or x.format is Format.BLOCKS:
            return x
        if x not in self._quantised or self._quantised[x].terms != terms:
            self._quantised[x] = replace(x, format=Format.BLOCKS, terms=terms)
            written = next((count for count in range(len(self.ops), 0, -1) if self.ops[count - 1].out is x), 0)
            self.ops.insert(written, ops.Quantise(x, self._quantised[x]))
        return self._quantised[x]

    def matmul(
        self, weight: Matrix, x: Rows, bias: Vector | None = None, add_to: Rows | None = None, terms: int = 1
    ) -> Rows:
        """Record `weight` times x, plus `bias`. If `add_to` is given, the result is added to it in place.

        If the weight is quantised, x is first quantised to `terms` bytes a value.
        """
        x = self.input_for(weight, x, terms)
        if add_to:
            return self.record(ops.MatMul(weight, x, bias, True, add_to))
        self.ops.insert(
            self._place_for_matmul(x), ops.MatMul(weight, x, bias, False, out := Rows(x.extent, weight.rows))
        )
        return out

    def masked_matmul(self, weight: Matrix, x: Rows, bias: Vector | None = None) -> Rows:
        assert x.extent is Extent.OUTPUTS
        return self.record(ops.MaskedMatMul(weight, self.input_for(weight, x), bias, Rows(x.extent, weight.rows)))

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> None:
        self.record(ops.Rope(angles, head_dim, x))

    def norm_rope(
        self, x: Rows, weight: Vector | None, epsilon: float, angles: Rows, head_dim: int, width: int
    ) -> Rows:
        """Record an RMS norm of each head of x, if there is a `weight`, and then NeoX-style rope. Return the result.

        It works in place if x is `width` values wide. If x is wider, only the first `head_dim` values of each head are
        used, and the result is new scratch of that width.
        """
        out = x if width == x.width else replace(x, width=width)
        return self.record(ops.NormRope(x, weight, epsilon, angles, head_dim, out))

    def store_kv(self, keys: Rows, values: Rows, kv: PagedKV) -> None:
        """Record writing each row's keys and values to the cache, and first to its tail if it has one."""
        if kv.tail:
            self.ops.append(ops.StoreKV(keys, values, kv.tail))
        self.ops.append(ops.CodeTiles(kv) if kv.kv_config.is_kvarn else ops.StoreKV(keys, values, kv))

    def attend(self, queries: Rows, kv: PagedKV, scale: float, sinks: Vector | None = None) -> Rows:
        return self.record(ops.Attend(queries, kv, scale, replace(queries), sinks))

    def swiglu(self, gate: Rows, up: Rows, share: Rows | None = None) -> Rows:
        return self.record(ops.SwiGLU(up, gate, share))

    def glu(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        """Record a gated activation. Plain SiLU becomes a SwiGLU, which backends fuse with the matmuls before it."""
        return self.swiglu(gate, up) if activation == SILU else self.record(ops.GLU(up, activation, gate))

    def activate(self, x: Rows, function: Ungated) -> Rows:
        return self.record(ops.Activate(function, x))

    def gate_heads(self, x: Rows, gates: Rows, head_dim: int) -> Rows:
        return self.record(ops.GateHeads(gates, head_dim, x))

    def gated_norm(self, x: Rows, gates: Rows, weight: Vector, epsilon: float) -> Rows:
        return self.record(ops.GatedNorm(gates, weight, epsilon, x))

    def convolve(self, x: Rows, taps: Matrix, history: Recurrent) -> Rows:
        return self.record(ops.Convolve(x, taps, history, replace(x)))

    def delta_rule(
        self,
        x: Rows,
        betas: Rows,
        alphas: Rows,
        rates: Vector,
        head_dim: int,
        memory: Recurrent,
        *,
        is_grouped: bool = False,
    ) -> Rows:
        out = replace(x, width=rates.length * head_dim)
        return self.record(ops.DeltaRule(x, betas, alphas, rates, head_dim, memory, out, is_grouped))

    def route(self, scores: Rows, used: int) -> Rows:
        return self.record(ops.Route(scores, Rows(scores.extent, used, Format.CHOICES)))

    def dispatch(self, x: Rows, choices: Rows, experts: int) -> tuple[Rows, Rows]:
        """Record copying each row of x once for each expert that it chose, in an order that the backend picks.

        Return the scratch for the copies, and the scratch that describes their order.
        """
        plan = replace(choices, format=Format.PLAN)
        return self.record(ops.Dispatch(x, choices, experts, plan, replace(x, width=choices.width * x.width))), plan

    def expert_product(
        self,
        stack: Stack,
        x: Rows,
        plan: Rows,
        gate: Rows | None = None,
        activation: Activation = SILU,
        *,
        quantise: bool = False,
    ) -> Rows:
        """Record the matmul of each row of x with its expert's matrix in `stack`, and its `activation` by any `gate`.

        x has a copy of each row for each expert that it chose, in the order that `plan` describes. `quantise` applies
        to the result. Unlike `matmul`, this does not quantise x.
        """
        out = Rows(x.extent, plan.width * stack.rows, Format.BLOCKS if quantise else Format.F32)
        product = ops.ExpertProduct(
            stack.matrix, stack.count, stack.first_row, x, gate, plan, out, activation, stack.bias, stack.scales
        )
        return self.record(product)

    def mix(self, x: Rows, choices: Rows, plan: Rows, add_to: Rows | None) -> Rows:
        out = add_to or Rows(x.extent, x.width // plan.width)
        return self.record(ops.Mix(x, choices, plan, out, add_to is not None))

    def select_outputs(self, x: Rows) -> Rows:
        """Record a copy of only those rows of x that need logits."""
        return self.record(ops.Select(x, replace(x, extent=Extent.OUTPUTS)))

    def sample(self, logits: Rows) -> Rows:
        return self.record(ops.Sample(logits, replace(logits), Rows(logits.extent, 1, Format.SAMPLED)))

    def top_k(self, logits: Rows, count: int) -> Rows:
        return self.record(ops.TopK(logits, Rows(logits.extent, count, Format.TOP_K)))

    def _place_for_matmul(self, x: Rows) -> int:
        """Return the index for a new matmul of x: the end, or straight after another if only scales have followed that.

        A backend runs neighbouring matmuls of one input together.
        """
        for place, op in zip(range(len(self.ops), 0, -1), reversed(self.ops), strict=True):
            if isinstance(op, ops.MatMul) and op.x is x:
                return place
            if not isinstance(op, ops.Scale) or op.out is x:
                break
        return len(self.ops)

    def record(self, op: ops.Op) -> Rows:
        """Append an operation whose result is scratch, and return that scratch."""
        assert isinstance(op.out, Rows)
        self.ops.append(op)
        # Whatever was computed from these rows before this write is stale.
        self._quantised.pop(op.out, None)
        self._shared.pop(op.out, None)
        return op.out
