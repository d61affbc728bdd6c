"""What an answer may hold besides text. The reader and the grammar both follow this one description."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.chat.conversation import Tool

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

# A vocabulary may have a control token for any of these. It is read as its spelling, so there is one case, not three.
TAGS = (THINK, END_THINK, CALL, END_CALL, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)


class CallForm(Enum):
    TAGGED_JSON = auto()  # <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    BARE_JSON = auto()  # {"name": "f", "parameters": {"a": 1}}, as the whole answer
    XML = auto()  # <tool_call><function=f><parameter=a>1</parameter></function></tool_call>


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    reasons: bool = False  # Whether the model writes thoughts between tags.
    starts_in_thought: bool = False  # The prompt has opened one.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # By name. With none, nothing is a call.
    calls: CallForm = CallForm.TAGGED_JSON
    parallel_calls: bool = True
    is_json: bool = False  # Once its text has begun, tags are only data.
    has_grammar: bool = False

    @property
    def tags_calls(self) -> bool:
        return bool(self.tools) and self.calls is not CallForm.BARE_JSON

    @property
    def thought_ends(self) -> tuple[str, ...]:
        """Models forget to close a thought before they call. A grammar cannot wait to see if they meant it."""
        return (END_THINK, CALL) if self.has_grammar and self.tags_calls else (END_THINK,)
