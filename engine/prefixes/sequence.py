"""Defines what an admitted job holds: its KV pages and recurrent state, and how many tokens they cover."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.memory.ledger import Lease
from engine.memory.pool import Holding
from engine.memory.transfer import Transfer
from engine.prefixes.tree import Block, Hit
from engine.protocol.images import ImageSpan, PromptImages


class TokenSource(Protocol):
    """The tokens of a sequence: its prompt, and then its output so far."""

    @property
    def prompt(self) -> Sequence[int]: ...

    @property
    def length(self) -> int: ...

    @property
    def skippable_tokens(self) -> int:
        """How many leading tokens may come from the cache. The others, always including the last, need logits."""

    @property
    def images(self) -> PromptImages | None: ...

    def keys(self, start: int, stop: int) -> list[int]:
        """Return a slice of the tokens, in which an image's are replaced by numbers that identify the image."""


@dataclass
class CacheUse:
    """How many prompt tokens a job first took from the prefix cache, and why it found no more (`ended_by`).

    It goes into the request's report, and resuming after a preemption does not change it.
    """

    cached_tokens: int = 0
    ended_by: str = "off"  # Why no more were found: off, new_text, no_snapshot, all_cached or logprobs.


@dataclass(eq=False, kw_only=True)
class SequenceState:
    """A job's KV pages and recurrent state on each device, how many tokens they cover, and its use of the cache.

    It is made on admission, and dropped when the job ends or is preempted.
    """

    source: TokenSource
    holdings: list[Holding]  # Its pages and recurrent state on each device.
    computed_tokens: int = 0  # How many tokens of the prompt and the output have their KV in those pages.
    draft_computed_tokens: int = 0  # The same, for a draft model that has a KV cache of its own.
    surplus_tokens: list[int] = field(default_factory=list)  # Accepted after the answer's end: computed, but not sent.
    is_intact: bool = True  # False if a failed step may have moved recurrent state past `computed_tokens`.
    proposer_notes: dict[str, Any] = field(default_factory=dict)  # Whatever speculation keeps about this sequence.
    awaits: Transfer | None = None  # While it is set, steps go on without this sequence.
    embeddings: Lease | None = None  # Those of the `encoded` image spans, on the main device.
    encoded: dict[ImageSpan, int] = field(default_factory=dict)  # Each span's first row in `embeddings`.
    history: Lease | None = None  # A copy of the output for the penalties to count, on the device that samples.
    stored_output_tokens: int = 0  # How many tokens are in it.

    # The prefix cache reads and writes the rest.
    uses_cache: bool
    cache_salt: str
    message_ends: Collection[int]  # The tokens that close a chat message.
    cache_use: CacheUse
    was_preempted: bool  # If so, `cache_use` is already final.
    may_resume: bool = True  # Until it has been looked up in the cache and has room. Until then, it holds nothing.
    hit_on_disk: Hit | None = None  # None until the disk has been searched.
    blocks: list[Block] = field(default_factory=list)  # Its leading full pages, which it shares through the cache.
    snapshot_positions: list[int] = field(default_factory=list)  # Where prefill pauses for a snapshot.

    @property
    def is_at_snapshot(self) -> bool:
        return bool(self.snapshot_positions) and self.snapshot_positions[0] == self.computed_tokens
