"""Turns chats into requests, by the model's template."""

from engine.chat.conversation import Chat
from engine.files import ModelFile
from engine.request import Request, Source
from engine.settings import EngineSettings
from engine.text import ChatTemplate, Tokenizer


class Chats:
    def __init__(self, file: ModelFile, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        self.template = ChatTemplate(file, tokenizer, settings.chat_template_file)

    def request(self, request_id: str, chat: Chat) -> Request:
        """With all that follows from the chat; the caller replaces the rest. Blocks; raises BadRequest."""
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        source = Source(messages, self.template.encode, has_tools=bool(chat.tools))
        return Request(id=request_id, prompts=[source.encode(messages)], starts_text=True, source=source)
