"""From a conversation to its prompt, and to what the engine and the parser need for its answer."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import BundleError
from ..format.manifest import DecoderEntry
from ..generation.grammar.matcher import is_enforceable
from ..inputs import chat_template
from ..inputs.tokenizer import Tokenizer
from . import histories, probing
from .call_formats import usual_formats
from .grammar import answer_grammar
from .markup import History, Markup, ends_with, has_tag
from .parser import AnswerForm
from .values import types_allowed

IMAGE_MARK = os.urandom(12).hex()  # stands in a message's text for an image; no client can spell it
_CUT = "qzcontinuehere"
_PLAIN_CALLS = usual_formats("<tool_call>", "</tool_call>")[:1]  # for a model that has no format of its own
_JSON_TYPES = {"string", "number", "boolean", "array", "object", "null"}
_NO_TOOLS = "this model's chat template has no tool calls that qplan can read, so it was not shown the tools"


@dataclass(frozen=True)
class Conversation:
    """Messages and tools are JSON, as in OpenAI's chats. Each `content` is text, and `arguments` a dict."""

    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    callable: Collection[str] = ()  # the names of those that this answer may call
    must_call: bool = False
    parallel: bool = True
    schema: dict[str, Any] | bool | None = None  # that the content must fit
    reasons: bool | None = None  # None: as the template does
    continues: bool = False  # the last message, in place of a new turn
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    images: Sequence[bytes] = ()  # a file for each `IMAGE_MARK` in the messages


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    options: dict[str, Any]  # for a task's `sequences`
    expected: AnswerForm
    warning: str | None


def chat_prompt(
    chat: Conversation, tokenizer: Tokenizer, decoder: DecoderEntry, finish: Callable[[str], str] = str
) -> ChatPrompt:
    """`finish` rewrites what the template gives, as to spell out images."""
    markup, warning = markup_of(tokenizer, decoder), None
    if chat.callable and not markup.calls and not chat.must_call:
        chat, warning = dataclasses.replace(chat, callable=()), _NO_TOOLS
    if not markup.calls or (markup.history.needs_tools and not chat.callable):
        history = History(reasoning_key=markup.history.reasoning_key)
        markup = dataclasses.replace(markup, calls=_PLAIN_CALLS, history=history)
    renderer = _Renderer(tokenizer.chat_template or "", decoder.special_tokens, markup, chat)
    given = [chat.messages, chat.tools if chat.callable else [], chat.variables]
    ids = tokenizer.encode_rendered(lambda masked: finish(renderer(masked)), json.loads(json.dumps(given)))

    functions = [tool["function"] for tool in chat.tools if tool["function"]["name"] in chat.callable]
    parameters = {each["name"]: each.get("parameters") or {"properties": {}} for each in functions}
    strict = {each["name"] for each in functions if each.get("strict") and not chat.continues}
    json_content = chat.schema is not None and not chat.must_call
    # Where a call is bare JSON, as the content is, only its end tells which of the two it was.
    sure = chat.must_call or (not markup.calls[0].is_bare if json_content else bool(strict))
    expected = AnswerForm(
        markup, parameters, chat.parallel, chat.must_call, sure, json_content, renderer.start
    )

    literals = "\n".join(markup.literals(with_calls=bool(parameters)))
    shown = {token for token, text in tokenizer.special.items() if text in literals}
    options: dict[str, Any] = {"show_special": shown - set(decoder.eos_ids)}
    if chat.must_call:  # there is no content to end, and a stop string could only break the call
        options["stop"] = ()
    may_reason = markup.reasoning and markup.reasoning.expected and renderer.start != "answer"
    if json_content and not (parameters or may_reason or markup.content_opening):
        options["json_schema"] = chat.schema
    elif json_content or sure:
        loose = {name: _loosened(schema) for name, schema in parameters.items() if name not in strict}
        enforced = parameters if chat.must_call else parameters | loose
        options["grammar"] = answer_grammar(expected, enforced, chat.schema, tokenizer)
    return ChatPrompt(ids, options, expected, warning)


def markup_of(tokenizer: Tokenizer, decoder: DecoderEntry) -> Markup:
    added = tokenizer.added_tokens()
    ends = tuple(text for text, token in added.items() if token in decoder.eos_ids)
    return _learnt(tokenizer.chat_template, tuple(decoder.special_tokens.items()), ends, tuple(added))


@functools.lru_cache(maxsize=16)
def _learnt(source: str, variables: Any, ends: tuple[str, ...], added: tuple[str, ...]) -> Markup:
    return probing.learn(source, dict(variables), ends, added)


def _loosened(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only the arguments' types, if need be: a tool that is not strict must not fail a request."""
    if not parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"} and is_enforceable(parameters):
        return parameters
    listed = parameters.get("properties")
    kinds = {key: types_allowed(key, parameters) for key in listed} if isinstance(listed, dict) else {}
    typed = {key: {"type": sorted(each)} for key, each in kinds.items() if each and each <= _JSON_TYPES}
    return {"properties": {key: typed.get(key, {}) for key in kinds}}


def _with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    if IMAGE_MARK not in (text := message.get("content") or ""):
        return message
    pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
    parts = [{"type": "image"} if each == IMAGE_MARK else {"type": "text", "text": each} for each in pieces]
    return message | {"content": parts}


class _Renderer:
    """Renders a conversation whose special tokens are masked, and notes where its prompt leaves off."""

    def __init__(self, source: str, tokens: Mapping[str, str], markup: Markup, chat: Conversation) -> None:
        self._source, self._tokens, self._markup, self._chat = source, tokens, markup, chat
        self.start: Literal["open", "reasoning", "answer", "content"] = "open"

    def __call__(self, given: Any) -> str:
        messages, tools, variables = given
        chat, reasoning = self._chat, self._markup.reasoning
        if chat.reasons is not None:
            variables = dict.fromkeys(probing.SWITCHES, chat.reasons) | variables
        if chat.continues:
            return self._continued(messages, tools, variables)
        text = self._render(messages, tools, variables)
        if not reasoning:
            return text
        opened = ends_with(text, reasoning.opening)
        # Where an answer is a series of messages, every prompt ends as reasoning does: with a new header.
        if ends_with(text, reasoning.closing) and not has_tag(self._markup.content_opening):
            self.start = "answer"
        elif chat.reasons is not False or not reasoning.expected:
            self.start = "reasoning" if opened else "open"
        else:
            self.start = "answer"
            switched_on = variables | dict.fromkeys(probing.SWITCHES, True)
            if opened or text == self._render(messages, tools, switched_on):  # the template has no switch
                text += reasoning.closing if opened else reasoning.opening + reasoning.closing
        return text

    def _continued(self, messages: list[Any], tools: list[Any], variables: dict[str, Any]) -> str:
        self.start, last = "content", {**messages[-1], "content": messages[-1]["content"] + _CUT}
        text = self._render([*messages[:-1], last], tools, variables | {"add_generation_prompt": False})
        if _CUT not in text:
            raise BundleError(
                "the model's chat template leaves out the last message, so it cannot be continued;"
                " send continue_final_message: false"
            )
        return text.rpartition(_CUT)[0]

    def _render(self, messages: list[Any], tools: list[Any], variables: dict[str, Any]) -> str:
        def render(messages: list[Any], tools: list[Any]) -> str:
            native = self._markup.history.lists_tools
            spelt = histories.as_template_wants(messages, self._markup, () if native else tools)
            spelt = [*map(_with_image_parts, spelt)]
            listed = tools if native and tools else None
            return chat_template.render(self._source, spelt, {**self._tokens, **variables, "tools": listed})

        try:
            return render(messages, tools)
        except BundleError:
            return render(*histories.plainest(messages, tools))
