"""A message's content as plain text, from whichever parts a client wrote it in."""

import re
from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from api.dialects.failures import lacking
from api.dialects.limits import MAX_PARTS
from engine import BadRequest, PastCall

_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_MEDIA = re.compile("image|audio|video|file|document|upload")  # Each dialect has its own names around these words.
_IMAGE_STAND_IN = "[image omitted]"  # Without it, the model would describe a picture that it never saw.


class Part(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None  # Of a `tool_reference`, which is what a search for tools returns.


Parts = Annotated[list[Part | str], Meta(max_length=MAX_PARTS)]
Content = str | Parts | dict[str, Any] | None


class ContentReader:
    """Reads the contents of one request, and counts what it leaves out so that the reply can say so."""

    def __init__(self, *, omit_images: bool) -> None:
        self._omit_images = omit_images
        self.omitted: Counter[str] = Counter()

    def text(self, content: Content, field: str) -> str:
        match content:
            case list():
                texts = (self.part(part, f"{field}[{index}]") for index, part in enumerate(content))
                return "\n".join(text for text in texts if text is not None)
            case {"type": "text", "text": str(text)}:
                return text
            case _:  # Scripts often pass on a tool's result as the object that it is.
                return _as_text(content)

    def part(self, part: Part | str, field: str) -> str | None:
        """None for a part that holds nothing to read, such as another provider's record of a web search."""
        if isinstance(part, str):
            return part
        if media := _MEDIA.search(part.type or ""):
            if media[0] != "image":
                raise lacking(field, f"audio, video or files, only text (this part is {part.type!r:.40})")
            if not self._omit_images:
                raise lacking(field, "images, only text; a server started with --images omit leaves them out")
            self.omitted["images"] += 1
            return _IMAGE_STAND_IN
        for text in (part.text, part.refusal, part.tool_name):
            if text is not None:
                return text
        if part.type in _TEXT_TYPES:
            raise BadRequest(f"{field}.text", f"{field}.text is required")
        self.omitted["parts"] += 1
        return None


def past_call(call_id: str | None, name: str | None, arguments: object) -> PastCall:
    """A call from the history, taken as it is: the turn that wrote it may have been cut short anywhere."""
    return PastCall(call_id or "", name or "", _as_text(arguments) or "{}")


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return msgspec.json.encode(value).decode()
