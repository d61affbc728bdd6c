"""Text in and out: tokens from prompts and chats, and text from the tokens of an answer."""

from engine.text.stream import Stops, TextStream
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Stops", "TextStream", "Tokenizer"]
