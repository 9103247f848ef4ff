"""A request's messages and tools in the form that chat templates expect, and a reply's calls in the API's."""

import json
import secrets
import string
from typing import Any

from noria.commands.serving.asks import BadRequest, Call, Message, Tool, read_object
from noria.text.tool_calls import ToolCall

_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates take no other


def _call(call: Call, where: str) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    try:
        arguments = read_object(arguments.encode()) if isinstance(arguments, str) else arguments
    except BadRequest as problem:
        raise BadRequest(f"{where}.function.arguments", str(problem)) from None
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def template_message(message: Message, index: int) -> dict[str, Any]:
    content = message.content or ""
    result = message.model_dump(include={"reasoning_content", "tool_call_id", "name"}, exclude_none=True)
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = content if isinstance(content, str) else "".join(part.text for part in content)
    if message.tool_calls:
        calls = enumerate(message.tool_calls)
        result["tool_calls"] = [_call(call, f"messages[{index}].tool_calls[{at}]") for at, call in calls]
        if message.reasoning_content and not content:
            result["thinking"] = message.reasoning_content  # gpt-oss's name for it
    return result


def template_tool(tool: Tool) -> dict[str, Any]:
    name, description, parameters = tool.function.name, tool.function.description, tool.function.parameters
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def api_call(call: ToolCall) -> dict[str, Any]:
    return {
        "id": "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH)),
        "type": "function",
        "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
    }


def api_message(reasoning: str, content: str, calls: list[ToolCall]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [api_call(call) for call in calls]
    return message
