"""How a fault in a model's files becomes one line that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

from engine.errors import ModelFileError

QUOTE_LIMIT_CHARS = 80


class Defect(Exception):
    """Something wrong with a file, found by code that need not know the file's name."""


@contextmanager
def blamed_on(source: str | PathLike[str]) -> Iterator[None]:
    """Report a defect or a failed system call as a fault of `source`."""
    try:
        yield
    except Defect as defect:
        raise ModelFileError(one_line(str(source)), one_line(str(defect))) from None
    except OSError as error:
        raise ModelFileError(one_line(str(source)), one_line(error.strerror or str(error))) from error


def quoted(value: object) -> str:
    """A value from a file, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= QUOTE_LIMIT_CHARS else f"{text[:QUOTE_LIMIT_CHARS]}..."


def one_line(text: str) -> str:
    """Escape line breaks and terminal controls."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
