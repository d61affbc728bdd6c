"""The merge loop of both kinds of tokenizer, which the `tokenizers` library runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import tokenizers


def build_merger(
    ids: Mapping[str, int],
    merges: Sequence[tuple[str, str]],
    *,
    pre_tokenizer: Mapping[str, object] | None = None,
    **options: object,
) -> Callable[[str], list[int]]:
    """Return a function from text to tokens. Earlier merges win. The options are those of `tokenizer.json`."""
    model = {"type": "BPE", "vocab": ids, "merges": merges, **options}
    # JSON is the one description that versions 0.23 and 1.0 of the library both accept.
    description = {"version": "1.0", "added_tokens": (), "model": model, "pre_tokenizer": pre_tokenizer}
    merger: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(description).decode())
    if hasattr(merger, "compile"):  # From 1.0, which would also spread one text over the cores that the kernels need.
        tokenizers.set_max_threads(1)
        merger = merger.compile()
    return lambda text: merger.encode(text).ids
