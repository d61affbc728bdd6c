"""The workloads that are timed, and Parkade's target speed on each, relative to its peers."""

from dataclasses import dataclass, replace

from api.client.llama_bench import Workload

PARKADE, LLAMA_CPP = "Parkade", "llama.cpp"
FLOOR = "a loop that only reads"  # Its speeds are recorded as an engine's are.
PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 512, 64, 8
DEPTH_TOKENS, DEEP_OUTPUT_TOKENS = 4096, 32
STEP_ROWS, STEP_REPEATS = (1, 2, 4, 8, 16), 8
FLOOR_TARGET = 0.9


@dataclass(frozen=True)
class Measure(Workload):
    """One timed workload, with its number of streams, its context depth, and the speed that Parkade should reach."""

    target: float  # Parkade's speed over llama.cpp's.
    streams: int = 1
    depth_tokens: int = 0  # The tokens that are already in the context.
    further_target: float = 1.0  # Parkade's speed over any other peer's.
    is_one_step: bool = False  # A prefill so short that HTTP would hide it. The server's own clock times its kernels.

    @property
    def label(self) -> str:
        if self.streams > 1:
            return f"{self.streams} streams, total"
        if self.is_one_step:
            return f"{self.tokens}-row step"
        return super().label + (f", {self.depth_tokens:,} deep" if self.depth_tokens else "")

    @property
    def repeats(self) -> int:
        """How many runs are averaged in each round."""
        return STEP_REPEATS if self.is_one_step else 1

    def target_beside(self, peer: str) -> float:
        """Return the ratio of Parkade's speed to this peer's that counts as meeting the target."""
        return self.target if peer == LLAMA_CPP else self.further_target

    def as_level(self) -> "Measure":
        """Return this measure with the target of being no slower than any peer."""
        return replace(self, target=1.0, further_target=1.0)


def all_measures(depth_tokens: int = DEPTH_TOKENS) -> list[Measure]:
    """Return the measures of a whole model."""
    return [
        Measure("prefill", True, PROMPT_TOKENS, target=2.0, further_target=1.4),
        Measure("decode", False, OUTPUT_TOKENS, target=1.3, further_target=1.1),
        Measure("streams", False, OUTPUT_TOKENS, target=2.5, streams=STREAMS),
        Measure("deep-prefill", True, PROMPT_TOKENS, target=1.5, depth_tokens=depth_tokens),
        Measure("deep-decode", False, DEEP_OUTPUT_TOKENS, target=1.5, depth_tokens=depth_tokens),
    ]


def step_measures() -> list[Measure]:
    """Return the measures of single steps with few rows, such as drafts and several streams give."""
    return [Measure(f"rows-{rows}", True, rows, target=1.0, is_one_step=True) for rows in STEP_ROWS]
