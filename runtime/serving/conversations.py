"""Reads a chat request's messages, tools and format. The Responses API shares what it spells alike."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..chat.probing import SWITCHES
from ..chat.prompts import IMAGE_MARK, Conversation
from .data_urls import read_image
from .requests import Fields

Message = dict[str, Any]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image")
_TOOL_NAME, _MOST_TOOLS = re.compile(r"[\w.:/-]{1,128}"), 512
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def read_chat(fields: Fields) -> Conversation:
    if not fields.need("messages", list):
        fields.refuse("messages", "is empty; give at least one")
    messages = [read_message(each) for each in fields.children("messages")]
    tools = [read_tool(each, each.child("function")) for each in fields.children("tools")]
    form = fields.child("response_format")
    schema = read_schema(form, form.child("json_schema"))
    return conversation(fields, messages, tools, schema, (fields, "reasoning_effort"))


def conversation(
    fields: Fields, messages: list[Message], tools: list[Message], schema: Any, effort: tuple[Fields, str]
) -> Conversation:
    """`effort` is where the request keeps its reasoning effort."""
    _name_results(messages)
    images = [image for message in messages for image in message.pop("images", ())]
    offered, must_call, parallel = _tool_choice(fields, [tool["function"]["name"] for tool in tools])
    continues = _continues(fields, messages)
    if continues and not messages[-1]["content"] and len(messages) > 1:
        messages, continues = messages[:-1], False
    if continues and (must_call or schema is not None):
        fields.refuse(
            "continue_final_message",
            "must be false with a JSON format or a required tool, since the last message is the assistant's",
        )
    reasons, variables = _reasoning(fields, *effort)
    return Conversation(
        messages, tools, offered, must_call, parallel, schema, reasons, continues, variables, images
    )


def read_message(message: Fields) -> Message:
    """Clients keep notes of their own in messages, so unknown fields are passed over."""
    if (role := message.need("role", str)) not in _ROLES:
        message.refuse("role", f"must be one of {', '.join(_ROLES)}")
    for key in ("audio", "images", "function_call"):
        if message.get(key, dict, list):
            message.refuse(key, "is not supported by this server; leave it out", "unsupported_parameter")
    read: Message = {"role": _ROLES[role], **({"images": []} if role == "user" else {})}
    read["content"] = read_text(message, "content", role not in ("assistant", "tool"), read.get("images"))
    if role == "tool":
        read["tool_call_id"] = message.need("tool_call_id", str)
    elif role == "assistant":
        if thought := message.get("reasoning_content", str) or message.get("reasoning", str):
            read["reasoning_content"] = thought
        if calls := message.children("tool_calls"):
            read["tool_calls"] = [read_call(call.need("id", str), call.child("function")) for call in calls]
    return read


def read_text(holder: Fields, key: str, required: bool = True, images: list[bytes] | None = None) -> str:
    """Where it may hold `images`, each is added to those, and leaves a mark in the text."""
    content = holder.need(key, str, list) if required else holder.get(key, str, list, default="")
    if isinstance(content, str):
        return content
    texts = []
    for part in holder.children(key):
        if (kind := part.need("type", str)) in _TEXT_PARTS:
            texts.append(part.need("refusal" if kind == "refusal" else "text", str))
        elif kind in _IMAGE_PARTS and images is not None:
            images.append(read_image(part))
            texts.append(IMAGE_MARK)
        else:
            part.refuse("type", "must be text or, in a user's message, an image")
    return "".join(texts)


def read_call(call_id: str, function: Fields) -> Message:
    name, arguments = function.need("name", str), function.get("arguments", str, dict, default={})
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        function.refuse("arguments", "must be a JSON object; leave out a call that was cut short")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tool(tool: Fields, function: Fields) -> Message:
    """As it was given, in its own order, since a template may print all of it."""
    if tool.get("type", str, default="function") != "function":
        tool.refuse("type", "must be function: this server runs no tools of its own")
    if not _TOOL_NAME.fullmatch(function.need("name", str)):
        function.refuse("name", "must be 1 to 128 letters, digits and any of _ - . : /")
    function.get("description", str)
    function.get("strict", bool)
    if function.get("parameters", dict, default={}).get("type", "object") != "object":
        function.refuse("parameters", "must be the schema of an object")
    return {
        "type": "function",
        "function": {key: item for key, item in function.given.items() if key != "type"},
    }


def read_schema(form: Fields, holder: Fields) -> Any:
    """The schema that the content must fit, or None. `holder` has it for the type `json_schema`."""
    if (kind := form.need("type", str) if form.given else "text") == "json_schema":
        return holder.need("schema", dict, bool)
    if kind == "json_object":
        return form.get("schema", dict, default={"type": "object"})  # llama.cpp's clients put one here
    if kind != "text":
        form.refuse("type", "must be text, json_object or json_schema")
    return None


def _name_results(messages: Sequence[Message]) -> None:
    """Some templates print the tool's name with its result."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message["tool_call_id"] in names:
            message["name"] = names[message["tool_call_id"]]


def _tool_choice(fields: Fields, names: Sequence[str]) -> tuple[Sequence[str], bool, bool]:
    """The tools that may be called; whether one must be; and whether several may be."""

    def named(choice: Fields) -> str:
        holder = choice.child("function") if "function" in choice.given else choice
        if (name := holder.need("name", str)) not in names:
            holder.refuse("name", f"is {name[:100]!r}, which is not among the tools; name one of them")
        return name

    if len(names) > _MOST_TOOLS or len(set(names)) < len(names):
        fields.refuse("tools", f"must be at most {_MOST_TOOLS}, each with a name of its own")
    mode = fields.get("tool_choice", str, dict, default="auto")
    parallel = fields.get("parallel_tool_calls", bool, default=True)
    if isinstance(mode, dict):
        choice = fields.child("tool_choice")
        if choice.get("type", str) != "allowed_tools":
            return [named(choice)], True, False
        choice = choice.child("allowed_tools") if "allowed_tools" in mode else choice
        mode, names = choice.need("mode", str), [*map(named, choice.children("tools"))]
    if mode not in ("auto", "none", "required", "any"):
        fields.refuse("tool_choice", "must be auto, none, required, or an object that names a function")
    if (must_call := mode in ("required", "any")) and not names:
        fields.refuse("tool_choice", "requires a call, but there are no tools; give some")
    return [] if mode == "none" else names, must_call, parallel


def _continues(fields: Fields, messages: Sequence[Message]) -> bool:
    possible = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    new_turn = fields.get("add_generation_prompt", bool, default=not possible)
    continues = fields.get("continue_final_message", bool, default=not new_turn)
    if continues and not possible:
        key = (
            "continue_final_message" if "continue_final_message" in fields.given else "add_generation_prompt"
        )
        fields.refuse(
            key, "asks to continue the last message, which must be the assistant's and have no calls"
        )
    return continues


def _reasoning(fields: Fields, holder: Fields, key: str) -> tuple[bool | None, dict[str, Any]]:
    """Whether to reason, if the request says; and the template's variables."""
    given, variables = fields.child("chat_template_kwargs"), {}
    for name in given.given.keys() & _OWN_VARIABLES:
        given.refuse(name, "is the server's to set; give it beside chat_template_kwargs")
    if (effort := holder.get(key, str)) not in (None, *_EFFORTS):
        holder.refuse(key, f"must be one of {', '.join(_EFFORTS)}")
    if effort not in (None, "none"):
        variables["reasoning_effort"] = effort
    said = [given.get(name, bool) for name in SWITCHES] + [effort and effort != "none"]
    return next((each for each in said if each is not None), None), variables | given.given
