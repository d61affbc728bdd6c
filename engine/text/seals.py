"""Telling the special tokens that a chat template wrote from look-alikes in the request.

Searching a request for special tokens is not enough, because a template trims, edits and joins its strings and may so
put one together. Instead the template's own are *sealed*: a lone surrogate goes inside each spelling in its source.
A request's strings are made well formed first, so they hold no seal, and only a sealed spelling becomes a token.
"""

from collections.abc import Iterator
from typing import Any

from engine.text.literals import Literals

_SEAL = "\ud800"

# Some templates build a token around a role, as in `'<|' + message.role + '|>'`. Their opening gets a weaker seal,
# which holds only if one of these roles completes it.
_ROLE_SEAL = "\ud801"
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Seals:
    """Seals the special tokens of one vocabulary, and finds them again."""

    def __init__(self, specials: Literals) -> None:
        self._specials = specials
        self._spellings = {token: _insert(_SEAL, text) for text, token in specials.tokens.items()}
        sealed = {spelling: token for token, spelling in self._spellings.items()}
        openings = set()
        for text, token in specials.tokens.items():
            for role in _ROLES:
                if (at := text.find(role)) > 0:
                    openings.add(text[:at])
                    sealed[_insert(_ROLE_SEAL, text)] = token
        self._role_openings = sorted(openings, key=len, reverse=True)
        self._sealed = Literals(sealed)

    def seal(self, text: str) -> str:
        """Seal the special tokens in text that came from the model file."""
        text = "".join(part if isinstance(part, str) else self._spellings[part] for part in self._specials.split(text))
        for opening in self._role_openings:
            if text.endswith(opening):
                return text.removesuffix(opening) + _insert(_ROLE_SEAL, opening)
        return text

    def split(self, prompt: str) -> Iterator[str | int]:
        """The sealed tokens of a rendered prompt and the plain text between them, in order."""
        return map(unsealed, self._sealed.split(prompt))


def unsealed(value: Any) -> Any:
    """A template's value as it would be without seals."""
    if isinstance(value, str):
        return value.replace(_SEAL, "").replace(_ROLE_SEAL, "")
    if type(value) in (list, tuple):
        return type(value)(map(unsealed, value))
    return value


def _insert(seal: str, spelling: str) -> str:
    # Inside, not in front: splitting at the plain spelling must not leave the seal behind for other text to pick up.
    return spelling[0] + seal + spelling[1:]
