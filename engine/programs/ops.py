"""The operations that every backend implements. Each writes its `out` and nothing else, unless it says so.

No row's result depends on which other rows share the step: see the numerics contract in docs/architecture.md.
"""

from dataclasses import dataclass

from engine.programs.operands import Matrix, PagedKV, Rows, Vector


@dataclass(frozen=True)
class Embed:
    """out = table[the row's token]"""

    table: Matrix
    out: Rows


@dataclass(frozen=True)
class Angles:
    """out = magnitude · (cos a, sin a), two halves, where a = the row's position · frequencies / divisors"""

    frequencies: Vector
    divisors: Vector | None
    magnitude: float
    out: Rows


@dataclass(frozen=True)
class Norm:
    """out = weight · x / sqrt(mean(x²) + epsilon)"""

    x: Rows
    weight: Vector
    epsilon: float
    out: Rows


@dataclass(frozen=True)
class Quantise:
    """out = x as int8, each block scaled so that its largest magnitude is 127, ties rounding to even"""

    x: Rows
    out: Rows


@dataclass(frozen=True)
class Product:
    """out = weight x + bias, or with `accumulate` out += that. x is quantised exactly when the weight is."""

    weight: Matrix
    x: Rows
    bias: Vector | None
    accumulate: bool
    out: Rows


@dataclass(frozen=True)
class Rotate:
    """Turn the pairs (2i, 2i + 1) at the start of each head of `out` by the row's angles, in place."""

    angles: Rows
    head_dim: int
    out: Rows


@dataclass(frozen=True)
class Store:
    """Round each row's keys and values to f16, saturating, and put them in the row's slot of its sequence."""

    keys: Rows
    values: Rows
    out: PagedKV


@dataclass(frozen=True)
class Attend:
    """out = softmax(scale · q·k) v, over the row itself, its ancestors and what its sequence held before the step"""

    queries: Rows
    kv: PagedKV
    scale: float
    out: Rows


@dataclass(frozen=True)
class Gate:
    """out = silu(out) · up, in place"""

    up: Rows
    out: Rows


@dataclass(frozen=True)
class Select:
    """out = the rows of x that need logits"""

    x: Rows
    out: Rows


@dataclass(frozen=True)
class Sample:
    """out = one token for each row of logits, as that row's draw asks. Also overwrites `work`."""

    logits: Rows
    work: Rows
    out: Rows


Op = Embed | Angles | Norm | Quantise | Product | Rotate | Store | Attend | Gate | Select | Sample


def scratch_of(op: Op) -> list[Rows]:
    return [operand for operand in vars(op).values() if isinstance(operand, Rows)]
