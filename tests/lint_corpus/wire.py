"""Turns, tools and cache markers, spelled in each of the three dialects."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Marked:
    """A text that carries a cache marker."""

    text: str


@dataclass(frozen=True)
class Turn:
    """One item on the wire. `role` may be "call" or "result", and `content` a list of texts."""

    role: str
    content: object
    call_id: str = ""
    tool: str = ""


def user(*parts):
    plain = len(parts) == 1 and isinstance(parts[0], str)
    return Turn("user", parts[0] if plain else list(parts))


def assistant(text):
    return Turn("assistant", text)


def cache_control(ttl=None):
    return {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})


def marker(dialect, ttl=None):
    if dialect == "messages":
        return {"cache_control": cache_control(ttl)}
    return {"prompt_cache_breakpoint": {"mode": "explicit"}}


def content(dialect, parts, ttl=None):
    if isinstance(parts, str):
        return parts
    kind = "input_text" if dialect == "responses" else "text"
    return [
        {"type": kind, "text": part.text} | marker(dialect, ttl)
        if isinstance(part, Marked)
        else {"type": kind, "text": part}
        for part in parts
    ]


def item(dialect, turn, ttl=None):
    if turn.role == "call":
        return _call(dialect, turn)
    if turn.role == "result":
        return _result(dialect, turn)
    return {"role": turn.role, "content": content(dialect, turn.content, ttl)}


def _call(dialect, turn):
    if dialect == "messages":
        use = {"type": "tool_use", "id": turn.call_id, "name": turn.tool}
        return {"role": "assistant", "content": [use | {"input": dict(turn.content)}]}
    function = {"name": turn.tool, "arguments": json.dumps(turn.content)}
    if dialect == "responses":
        return {"type": "function_call", "call_id": turn.call_id} | function
    call = {"id": turn.call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _result(dialect, turn):
    if dialect == "messages":
        result = {"type": "tool_result", "tool_use_id": turn.call_id, "content": turn.content}
        return {"role": "user", "content": [result]}
    if dialect == "responses":
        return {"type": "function_call_output", "call_id": turn.call_id, "output": turn.content}
    return {"role": "tool", "tool_call_id": turn.call_id, "content": turn.content}


def definition(dialect, name, description, schema):
    head = {"name": name, "description": description}
    if dialect == "messages":
        return head | {"input_schema": schema}
    if dialect == "responses":
        return {"type": "function"} | head | {"parameters": schema}
    return {"type": "function", "function": head | {"parameters": schema}}
