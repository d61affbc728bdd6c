"""Runs llama.cpp through llama-cpp-python's C interface, as a peer for speed and as a reference for logits."""

import ctypes
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NewType, Self

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from api.client.llama_bench import ALL_LAYERS, PeerFailed
from engine.files import cache, locate

BATCH_TOKENS = 512
SHALLOW_CONTEXT_TOKENS = 768

Model = NewType("Model", int)  # An address in the library.

_quiet = llama.llama_log_callback(lambda level, text, user_data: None)
llama.llama_log_set(_quiet, None)
llama.llama_backend_init()


def description() -> str:
    features = llama.llama_print_system_info().decode().replace(" = 1 |", "").removeprefix("CPU : ").strip()
    return f"llama-cpp-python {llama.__version__} ({features})"


def has_cuda() -> bool:
    return bool(llama.llama_supports_gpu_offload()) and "CUDA" in llama.llama_print_system_info().decode()


def q4_k_m(checkpoint: str) -> Path:
    """Return the checkpoint quantised to Q4_K_M by llama.cpp. The file is cached beside the F16 conversion."""
    source = locate(checkpoint, "F16")
    target = source.with_name(source.name.replace("F16", "llama.cpp-Q4_K_M"))

    def write(path: Path) -> None:
        options = llama.llama_model_quantize_default_params()
        options.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_K_M
        if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise {source}")

    cache.store(target, source.stat().st_size // 2, write)
    return target


@contextmanager
def loaded(path: Path, *, on_card: bool = False) -> Iterator[Model]:
    """Load a model into llama.cpp for the length of the block. Raise PeerFailed if it cannot be loaded."""
    if on_card and not has_cuda():
        raise PeerFailed("llama-cpp-python was built without CUDA, or finds no card")
    options = llama.llama_model_default_params()
    options.n_gpu_layers = ALL_LAYERS if on_card else 0
    options.split_mode = llama.LLAMA_SPLIT_MODE_NONE if on_card else options.split_mode  # Parkade, too, takes one.
    options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # Mapped weights could be evicted, and the disk would be timed.
    if not (model := llama.llama_model_load_from_file(bytes(path), options)):
        raise PeerFailed(f"it could not load {path.name}")
    try:
        yield model
    finally:
        llama.llama_model_free(model)


class Peer:
    """One llama.cpp context. Several contexts, with different settings, can share a loaded model's weights."""

    def __init__(
        self,
        model: Model,
        threads: int,
        *,
        flash_attention: bool,
        sequences: int = 1,
        f32_cache: bool = False,
        depth_tokens: int = 0,
        on_card: bool = False,
    ) -> None:
        """Create the context. With `depth_tokens`, call `fill` next: speeds are then measured at that depth."""
        self._depth_tokens = depth_tokens
        # A sliding window would hold all the copies, since they share their positions.
        can_copy = not on_card and not llama.llama_model_n_swa(model)
        self._copies = max(depth_tokens // BATCH_TOKENS - 1, 0) if can_copy else 0
        self._next_position = depth_tokens - self._copies * BATCH_TOKENS
        self._can_rewind = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        self._filled_state: ctypes.Array[ctypes.c_uint8] | None = None
        self._vocabulary_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = (depth_tokens + SHALLOW_CONTEXT_TOKENS) * sequences, sequences
        if self._copies:  # They arrive as a second sequence in the same cache.
            options.n_seq_max, options.kv_unified = 2, True
        options.n_batch = options.n_ubatch = BATCH_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        options.op_offload = on_card  # Or a CUDA build would send prefill to the card even with no layers there.
        if f32_cache:
            options.type_k = options.type_v = llama.GGML_TYPE_F32
        self._context = llama.llama_init_from_model(model, options)
        if not self._context:
            raise PeerFailed("it could not make a context")
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)

    def logits(self, tokens: Sequence[int], chunk: int) -> NDArray[np.float32]:
        """Return the logits at every position of `tokens`, which are prefilled `chunk` at a time."""
        self._forget()
        rows = []
        for first in range(0, len(tokens), chunk):
            part = tokens[first : first + chunk]
            self._step([(0, position, token, True) for position, token in enumerate(part, first)])
            shape = (len(part), self._vocabulary_size)
            rows.append(np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape).copy())
        return np.concatenate(rows)

    def fill(self) -> None:
        """Put `depth_tokens` random tokens in the context. A recurrent model cannot rewind, so its state is also saved.

        Prefilling a deep context on the CPU takes many minutes. So where possible only the first batch is computed, and
        its keys and values are copied into further cells of the cache. Attention reads those as it would any others.
        """
        self._forget()
        for first in range(0, self._next_position, BATCH_TOKENS):
            self._step(self._prompt(first, min(first + BATCH_TOKENS, self._next_position)))
            if first == 0 and self._copies:
                self._copy_context()
        if not self._can_rewind:
            self._filled_state = self._state()

    @property
    def state_bytes(self) -> int:
        """The size of the first sequence's saved state, which has the keys and values of every cell that it holds."""
        return int(llama.llama_state_seq_get_size(self._context, 0))

    def prefill_speed(self, tokens: int) -> float:
        self._return_to_depth()
        rows = self._prompt(self._next_position, self._next_position + tokens)
        began = time.perf_counter()
        self._step(rows)
        return tokens / (time.perf_counter() - began)

    def decode_speed(self, tokens: int, sequences: int = 1) -> float:
        """Return the total tokens per second of all sequences. As in llama-bench, nothing is sampled or sent."""
        self._return_to_depth()
        began = time.perf_counter()
        for position in range(self._next_position, self._next_position + tokens):
            self._step([(sequence, position, self._any_token(), True) for sequence in range(sequences)])
        return tokens * sequences / (time.perf_counter() - began)

    def _step(self, rows: Sequence[tuple[int, int, int, bool]]) -> None:
        """Run one batch. Each row is a sequence, a position, a token, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, wants_logits) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wants_logits
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if status := llama.llama_decode(self._context, batch):
            raise PeerFailed(f"llama_decode returned {status}")
        llama.llama_synchronize(self._context)

    def _prompt(self, start: int, stop: int) -> list[tuple[int, int, int, bool]]:
        return [(0, position, self._any_token(), position == stop - 1) for position in range(start, stop)]

    def _state(self) -> "ctypes.Array[ctypes.c_uint8]":
        state = (ctypes.c_uint8 * self.state_bytes)()
        llama.llama_state_seq_get_data(self._context, state, len(state), 0)
        return state

    def _copy_context(self) -> None:
        memory, state = llama.llama_get_memory(self._context), self._state()
        for _ in range(self._copies):
            held_bytes = self.state_bytes
            llama.llama_state_seq_set_data(self._context, state, len(state), 1)
            llama.llama_memory_seq_cp(memory, 1, 0, -1, -1)
            llama.llama_memory_seq_rm(memory, 1, -1, -1)
            if self.state_bytes <= held_bytes:
                raise PeerFailed("its cache did not grow when a batch was copied into it")

    def _return_to_depth(self) -> None:
        """Discard what the last measurement added to the context."""
        memory = llama.llama_get_memory(self._context)
        if self._depth_tokens and self._can_rewind:
            llama.llama_memory_seq_rm(memory, 0, self._next_position, -1)
        else:
            self._forget()
        if state := self._filled_state:
            llama.llama_state_seq_set_data(self._context, state, len(state), 0)
        if (position := llama.llama_memory_seq_pos_max(memory, 0) + 1) != self._next_position:
            raise PeerFailed(f"its next position is {position:,}, and should be {self._next_position:,}")

    def _forget(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def _any_token(self) -> int:
        return random.randrange(self._vocabulary_size)
