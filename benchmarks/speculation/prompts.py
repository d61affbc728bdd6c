"""Reads the prompts of `prompts.toml` as chats."""

import tomllib
from pathlib import Path
from typing import Any

KINDS = ("code", "editing", "chat", "agent")

Chat = list[dict[str, str]]

# It is not among the prompts, since some of llama-server's settings remember earlier answers.
WARM_UP: Chat = [{"role": "user", "content": "Write this three times: The ferry leaves the north quay at seven."}]


def chats() -> dict[str, list[Chat]]:
    """Return the chats of each kind."""
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    questions = {kind: [[_message("user", text)] for text in data[kind]] for kind in KINDS if kind != "agent"}
    agent = [_transcript(data["agent_system"], data["agent_reminder"], each) for each in data["agent"]]
    return questions | {"agent": agent}


def _transcript(system: str, reminder: str, turn: dict[str, Any]) -> Chat:
    """Return an agent's chat. Results come from the user, in tags, since many templates have no role for tools."""
    chat = [_message("system", system), _message("user", turn["task"])]
    for step in turn["steps"]:
        chat.append(_message("assistant", f"<tool_call>{step['call']}</tool_call>"))
        chat.append(_message("user", f"<tool_response>\n{step['result'].strip()}\n</tool_response>"))
    chat[-1]["content"] += f"\n\n{reminder}"
    return chat


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
