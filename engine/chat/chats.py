"""Turns chats into requests, by the model's template."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from engine.chat.conversation import Chat, Tool
from engine.chat.form import THINK, AnswerForm, CallForm
from engine.chat.history import template_inputs
from engine.chat.traits import Traits, traits_of
from engine.chat.variables import template_variables
from engine.errors import BadRequest
from engine.files import ModelFile
from engine.request import Messages, Request, Source
from engine.settings import EngineSettings
from engine.text import ChatTemplate, Tokenizer
from engine.text.allowance import Runaway

_TAIL_TOKENS = 16  # Enough for an opening tag and the space after it, however they are spelled.


class Chats:
    def __init__(self, file: ModelFile, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        self.template = ChatTemplate(file, tokenizer, settings.chat_template_file)
        self._tokenizer, self._settings = tokenizer, settings

    def request(self, request_id: str, chat: Chat) -> Request:
        """With all that follows from the chat; the caller replaces the rest. Blocks; raises BadRequest."""
        callable_tools = _callable_tools(chat)
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        traits, encode, prompt = self._render(chat, messages)
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:])
        form = AnswerForm(
            reasons=traits.reasons,
            starts_in_thought=traits.reasons and tail.rstrip().endswith(THINK),
            tools=callable_tools,
            calls=traits.calls or CallForm.TAGGED_JSON,
            parallel_calls=chat.parallel_calls,
            is_json=chat.schema is not None,
        )
        return Request(
            id=request_id,
            prompts=[prompt],
            starts_text=True,
            source=Source(messages, encode, has_tools=bool(chat.tools)),
            form=form if form.reasons or form.tools or form.is_json else None,
        )

    @cached_property
    def _traits(self) -> Traits:
        return traits_of(self.template)

    def _render(self, chat: Chat, messages: Messages) -> tuple[Traits, Callable[[Messages], list[int]], list[int]]:
        """Each time that the template fails, less is asked of it."""
        found = self._traits
        alternating = replace(found, needs_alternation=True, takes_late_system=False)
        failures = []
        for traits in (found, replace(found, needs_query=True), alternating, replace(alternating, calls=None)):
            encode = self._encoder(chat, traits)
            try:
                return traits, encode, encode(messages)
            except Runaway:
                raise
            except BadRequest as failure:
                failures.append(failure)
            except RecursionError:
                failures.append(BadRequest("tools", "a tool's schema or arguments are nested too deeply"))
        raise failures[0]

    def _encoder(self, chat: Chat, traits: Traits) -> Callable[[Messages], list[int]]:
        variables = template_variables(chat, self._settings, self.template)
        tools = () if chat.tool_choice == "none" else chat.tools

        def encode(contents: Messages) -> list[int]:
            messages = [replace(old, content=new["content"]) for old, new in zip(chat.messages, contents, strict=True)]
            return self.template.encode(**template_inputs(messages, tools, traits), **variables)

        return encode


def _callable_tools(chat: Chat) -> dict[str, Tool]:
    tools = {tool.name: tool for tool in chat.tools}
    if chat.tool_choice != "required":
        return tools if chat.tool_choice == "auto" else {}
    if not tools:
        raise BadRequest("tool_choice", "tool_choice requires a call, but there are no tools")
    if chat.required_tool is None:
        return tools
    if chat.required_tool not in tools:
        raise BadRequest("tool_choice", f"tool_choice names {chat.required_tool[:100]!r}, which is not among the tools")
    return {chat.required_tool: tools[chat.required_tool]}
