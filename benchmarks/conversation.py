"""Builds a coding agent's history as a request body for each dialect."""

import json
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

SYSTEM, TASK = "You are a careful programmer.", "Find the bug."
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "string", "description": f"The {name} to act on, in full."}
        for name in ("path", "pattern")
    },
    "required": ["path"],
}
TOOLS = [
    {"name": f"tool_{i}", "description": f"Tool {i} reads a file and returns what matches. " * 6}
    for i in range(24)
]


class Step(NamedTuple):
    id: str
    remark: str
    tool: str
    arguments: dict
    result: str

    @property
    def function(self):
        return {"name": self.tool, "arguments": json.dumps(self.arguments)}


@cache
def _source():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def step(owner, i, size):
    """Make a tool call that reads Python's source. Two owners' steps never have the same text."""
    result = f"{owner}\n{_source()[i * 2000 : i * 2000 + size]}"
    arguments = {"path": f"{owner}/module_{i}.py"}
    return Step(f"call_{i}", f"Next I read module {i}.", f"tool_{i % 24}", arguments, result)


def chat(steps):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for s in steps:
        call = {"id": s.id, "type": "function", "function": s.function}
        messages.append({"role": "assistant", "content": s.remark, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": s.id, "content": s.result})
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    return {"messages": messages, "tools": tools, "max_tokens": 1}


def responses(steps):
    items = [{"role": "user", "content": TASK}]
    for s in steps:
        items.append({"role": "assistant", "content": s.remark})
        items.append({"type": "function_call", "call_id": s.id, **s.function})
        items.append({"type": "function_call_output", "call_id": s.id, "output": s.result})
    tools = [{"type": "function", **tool, "parameters": SCHEMA, "strict": False} for tool in TOOLS]
    # Agents that resend their history ask for it not to be stored.
    options = {"max_output_tokens": 1, "store": False}
    return {"instructions": SYSTEM, "input": items, "tools": tools, **options}


def messages(steps):
    turns = [{"role": "user", "content": TASK}]
    for s in steps:
        call = {"type": "tool_use", "id": s.id, "name": s.tool, "input": s.arguments}
        result = {"type": "tool_result", "tool_use_id": s.id, "content": s.result}
        turns.append({"role": "assistant", "content": [{"type": "text", "text": s.remark}, call]})
        turns.append({"role": "user", "content": [result]})
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return {"system": SYSTEM, "messages": turns, "tools": tools, "max_tokens": 1}


BODIES = {"chat/completions": chat, "responses": responses, "messages": messages}
