"""Encodes text to tokens and decodes it again, with the vocabulary in a model file's metadata."""

import re
import time
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Protocol

from engine.errors import BadRequest, ModelFileError
from engine.files import ModelFile
from engine.text.byte_level import ByteLevel
from engine.text.gemma4 import Gemma4
from engine.text.literals import Literals
from engine.text.merging import return_freed_memory
from engine.text.sentencepiece import SentencePiece
from engine.text.unigram import Unigram
from engine.text.vocabulary import Kind, Vocabulary
from engine.text.wordpiece import WordPiece

# Merging takes far more memory than the text it works on, so long text is encoded in chunks. A chunk ends at the first
# place past CHUNK_CHARS where a cut cannot change the tokens. Only a run with no such place is cut by force.
CHUNK_CHARS = 1 << 12
MAX_CHUNK_CHARS = 1 << 16

# The library releases the GIL for each chunk, but so briefly that a waiting thread can miss it repeatedly. So encoding
# sleeps for a moment at intervals.
_PAUSE_EVERY_S = 0.002
_PAUSE_S = 0.0001

_SURROGATE = re.compile("[\ud800-\udfff]")


class Scheme(Protocol):
    """A tokenizer algorithm, as selected by `tokenizer.ggml.model`. It handles plain text, not special tokens."""

    adds_bos_by_default: bool
    composes: bool  # Whether text is normalised to NFC before it is encoded.
    adds_space_prefix: bool  # Whether a space is added at the start of the text.
    prefixes_after_special: bool  # Whether a space is also added after each special token.

    def encode(self, text: str) -> list[int]: ...

    def prefix(self, text: str) -> str:
        """Return the space that the tokenizer puts before this text, or an empty string if the text needs none.

        It is called only if the scheme adds a space there: at the start of the input, or after a special token.
        """

    def find_cut(self, text: str, start: int, end: int) -> int | None:
        """Return the first index in [start, end) at which the text can be cut without changing its tokens."""

    def piece(self, text: str, kind: Kind) -> bytes:
        """Return the bytes that an ordinary token stands for, given its spelling in the file's vocabulary."""


_OMITTED_KINDS = frozenset((Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED))
_SCHEMES: dict[str, Callable[[ModelFile, Vocabulary], Scheme]] = {
    "gpt2": ByteLevel,
    "llama": SentencePiece,
    "gemma4": Gemma4,
    "bert": WordPiece,
    "t5": Unigram,
}


def well_formed(text: str) -> str:
    """Return the text with each lone surrogate replaced by U+FFFD. JSON can carry those, but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class Tokenizer:
    """A model's tokenizer. It never changes once built, so threads may share it."""

    def __init__(self, file: ModelFile) -> None:
        name = file.text("tokenizer.ggml.model")
        if name not in _SCHEMES:
            raise ModelFileError(file.path, f"unknown tokenizer.ggml.model {name!r} (known: {', '.join(_SCHEMES)})")
        if name != "bert":
            _refuse_unsupported_keys(file)
        vocabulary = Vocabulary(file)
        try:
            self._scheme = _SCHEMES[name](file, vocabulary)
        except ValueError as error:  # The library has checks of its own.
            raise vocabulary.damaged(" ".join(str(error)[:200].split())) from error
        self._kinds = vocabulary.kinds
        self._strips_before, self._strips_after = vocabulary.strips_before, vocabulary.strips_after
        ordinary = (Kind.NORMAL, Kind.BYTE)
        # All tokens' bytes lie in one string, since an object for each would take several times the memory.
        pieces, self._piece_starts = bytearray(), array("Q", [0])
        for text, kind in zip(vocabulary.texts, vocabulary.kinds, strict=True):
            pieces += self._scheme.piece(text, kind) if text and kind in ordinary else text.encode()
            self._piece_starts.append(len(pieces))
        self._pieces, self.size = bytes(pieces), len(self._piece_starts) - 1
        # Results reuse these int objects, so that a token in a list costs 8 bytes instead of 40.
        self._shared_ints = list(range(self.size))

        self.bos, self.eos, self.end_tokens = vocabulary.bos, vocabulary.eos, vocabulary.end_tokens
        self.message_ends = vocabulary.message_ends  # The end tokens, and those that close only a message of a chat.
        self.suppressed = vocabulary.suppressed  # The tokens that must never be sampled.
        self.infill = vocabulary.infill  # The tokens for filling in the middle, if it has them.
        self.adds_space_prefix = self._scheme.adds_space_prefix
        self._adds_bos = file.flag("tokenizer.ggml.add_bos_token", default=self._scheme.adds_bos_by_default)
        self._adds_bos |= name == "gemma4"  # The model always needs it, though its first files say otherwise.
        self._adds_eos = file.flag("tokenizer.ggml.add_eos_token", default=name == "t5")
        if name == "bert":  # Every input lies between [CLS] and [SEP], whatever the file says.
            self._adds_bos = self._adds_eos = True
        # The tokens that the model expects before and after a whole text.
        self.opening = [self.bos] if self._adds_bos and self.bos is not None else []
        self.closing = [self.eos] if self._adds_eos and self.eos is not None else []

        added = vocabulary.of_kind(Kind.USER_DEFINED)
        words = {text: token for text, token in added.items() if text in vocabulary.added_words}
        markup = {text: token for text, token in added.items() if text not in words}
        self._added_words = Literals(words)
        self.specials = Literals(markup | vocabulary.of_kind(Kind.CONTROL, Kind.UNKNOWN))
        del vocabulary, pieces
        return_freed_memory()

    def encode(self, text: str, *, parse_special: bool = True, add_special: bool = False) -> list[int]:
        """Return the tokens of the text.

        If `parse_special` is false, a special token's spelling is encoded as plain text. If `add_special` is true, BOS
        and EOS are added where the file asks for them, unless they are already there.
        """
        tokens = self.encode_parts(self.specials.split(text) if parse_special else [text], add_bos=add_special)
        if add_special and self._adds_eos and self.eos is not None and tokens[-1:] != [self.eos]:
            tokens.append(self.eos)
        return tokens

    def encode_parts(self, parts: Iterable[str | int], *, add_bos: bool, verbatim: bool = False) -> list[int]:
        """Return the tokens for a sequence of special token ids and plain strings.

        BOS is added only if `add_bos` is true, the file asks for it, and it is not already first. If `verbatim` is
        true, the tokens spell exactly the text: no space is added or stripped, and the text is not normalised.
        """
        tokens: list[int] = []
        paused_at = time.monotonic()
        for run in self._runs(parts, verbatim):
            tokens.extend(map(self._shared_ints.__getitem__, run))
            if time.monotonic() - paused_at > _PAUSE_EVERY_S:
                time.sleep(_PAUSE_S)
                paused_at = time.monotonic()
        if add_bos and self._adds_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def piece(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a UTF-8 character. A control token gives its spelling."""
        return self._pieces[self._piece_starts[token] : self._piece_starts[token + 1]]

    def is_control(self, token: int) -> bool:
        """Whether the token is a control, unknown or unused one, and so is omitted from an answer's text.

        User-defined tokens, such as `</think>`, are not control tokens.
        """
        return self._kinds[token] in _OMITTED_KINDS

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of the tokens. Control tokens are spelled out, and spaces that `encode` added are dropped.

        An id outside the vocabulary raises BadRequest.
        """
        data = bytearray()
        prefixed = self.adds_space_prefix
        for index, token in enumerate(tokens):
            if not 0 <= token < self.size:
                raise BadRequest("tokens", f"{token} is not a token of this model, whose ids are 0 to {self.size - 1}")
            ordinary = self._kinds[token] in (Kind.NORMAL, Kind.BYTE)
            data += self.piece(token).removeprefix(b" ") if prefixed and ordinary else self.piece(token)
            is_added_bos = index == 0 and token == self.bos and self._adds_bos
            prefixed = self.adds_space_prefix if is_added_bos else self._scheme.prefixes_after_special and not ordinary
        return data.decode(errors="replace")

    def _runs(self, parts: Iterable[str | int], verbatim: bool) -> Iterator[list[int]]:
        """Yield the tokens of `parts`, which are special token ids and plain strings, in short lists.

        A special or user-defined token is a list of its own, and other text is encoded some thousands of characters at
        a time. With `verbatim`, no space is added or stripped, and the text is not normalised.
        """
        items = chain.from_iterable(
            self._added_words.split(part) if isinstance(part, str) else [part] for part in parts
        )
        previous: str | int | None = None
        for item, following in pairwise(chain(items, [None])):
            if isinstance(item, int):
                yield [item]
            elif item and verbatim:
                yield from (self._scheme.encode(well_formed(chunk)) for chunk in self._chunks(item, ""))
            elif item:
                text = item.lstrip() if previous in self._strips_after else item
                text = text.rstrip() if following in self._strips_before else text
                is_prefixed = self.adds_space_prefix if previous is None else self._scheme.prefixes_after_special
                for chunk in self._chunks(text, self._scheme.prefix(text) if is_prefixed else ""):
                    composed = unicodedata.normalize("NFC", chunk) if self._scheme.composes else chunk
                    yield self._scheme.encode(well_formed(composed))
            previous = item

    def _chunks(self, text: str, prefix: str) -> Iterator[str]:
        """Yield the text in pieces of about `CHUNK_CHARS` characters, with `prefix` before the first.

        Each is cut where that cannot change the tokens, or by force at `MAX_CHUNK_CHARS` if there is no such place.
        """
        start = 0
        while start < len(text):
            limit = start + MAX_CHUNK_CHARS
            end = self._scheme.find_cut(text, start + CHUNK_CHARS, limit) or limit
            yield prefix + text[start:end]
            start, prefix = end, ""


def _refuse_unsupported_keys(file: ModelFile) -> None:
    for key in ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"):
        if file.flag(key, default=False):
            raise ModelFileError(file.path, f"{key} is not supported")
