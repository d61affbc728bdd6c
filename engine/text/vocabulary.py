"""A file's tokens and their kinds, read and checked."""

from enum import IntEnum

from engine.errors import ModelFileError
from engine.files import ModelFile

# Files often name one end token, while their model ends a turn with another.
END_OF_TURN = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|end|>",
        "<end_of_turn>",
        "<｜end▁of▁sentence｜>",
    }
)


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """The tokens as the file spells them. It is needed only while a tokenizer is built."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self.texts = file.texts("tokenizer.ggml.tokens")
        if not self.texts:
            raise self.damaged("it has no tokens")
        self.kinds = self._read_kinds()
        self.bos = self._named("bos")
        self.eos = self._named("eos")
        named_ends = {self.eos, self._named("eot"), self._named("eom")}
        self.end_tokens = frozenset(
            token for token, text in enumerate(self.texts) if token in named_ends or text in END_OF_TURN
        )
        for token in (self.bos, *self.end_tokens):
            if token is not None and self._is_mislabelled_control(token):
                self.kinds[token] = Kind.CONTROL

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        """The ids of such tokens, by spelling. Of two that are spelled alike, text gets the first."""
        ids: dict[str, int] = {}
        for token, text in enumerate(self.texts):
            if text and self.kinds[token] in kinds:
                ids.setdefault(text, token)
        return ids

    def damaged(self, defect: str) -> ModelFileError:
        return ModelFileError(self._file.path, f"the vocabulary is damaged: {defect}")

    def _read_kinds(self) -> list[Kind]:
        stored = self._file.integers("tokenizer.ggml.token_type", default=None)
        numbers = [Kind.NORMAL] * len(self.texts) if stored is None else stored.tolist()
        if len(numbers) != len(self.texts):
            raise self.damaged(f"it has {len(self.texts)} tokens but {len(numbers)} token types")
        kinds = {kind.value: kind for kind in Kind}
        if unknown := set(numbers) - kinds.keys():
            raise self.damaged(f"{min(unknown)} is not a token type")
        return [kinds[number] for number in numbers]

    def _named(self, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        token = self._file.integer(key, default=None)
        if token is not None and not 0 <= token < len(self.texts):
            raise self.damaged(f"{key} is {token}, but there are {len(self.texts)} tokens")
        return token

    def _is_mislabelled_control(self, token: int) -> bool:
        """Some converters label the tokens that open and end a text as if they were words."""
        text = self.texts[token]
        return self.kinds[token] in (Kind.NORMAL, Kind.USER_DEFINED) and text.startswith("<") and text.endswith(">")
