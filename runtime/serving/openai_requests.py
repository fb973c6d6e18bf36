"""From the body of a request in OpenAI's API to the sequences that it asks for."""

import dataclasses
import math
from typing import Any

from ..errors import BundleError
from ..generation.best_of.rules import Rules
from ..sampling_params import Sampling
from ..tasks.causal_lm import CausalLMRunner
from .generations import Order
from .requests import Fields, Refusal
from .service import Service

_MOST_LOGPROBS, _MOST_STOPS, _LONGEST_STOP = 20, 16, 256
_SLICE = 8192  # characters
_FAR_PAST = 4  # times the context: a template may leave parts of the earlier turns out
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Fields that change nothing here: at any value, or at those that ask for nothing.
_HARMLESS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(("user", "metadata", "service_tier", "prompt_cache_key", "safety_identifier")),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("echo", "store"), (False,)),
    "parallel_tool_calls": None,
    "tool_choice": ("none", "auto"),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
}


def read_order(service: Service, body: bytes | bytearray, chat: bool) -> Order:
    fields, task = Fields.parse(body), service.bundle.language_model
    service.check_name(fields.get("model", str))
    samples, options = fields.number("n", int, 1, default=1), _options(fields, service, chat)
    drawn = fields.number("best_of", int, samples, default=samples)
    rules, explain = _selection(fields, samples, drawn, options["sampling"])
    stream = fields.get("stream", bool, default=False)
    stream_usage = fields.child("stream_options").get("include_usage", bool, default=False)
    given, key = ([_messages(fields)], "messages") if chat else (_prompts(fields), "prompt")
    fields.refuse_others(_HARMLESS)
    service.check_size(len(given) * drawn, "best_of" if drawn > samples else "n" if samples > 1 else key)
    try:
        prompts = [_encoded(task, prompt, key) for prompt in given]
        best_ofs = [task.best_of(ids, drawn, rules, **options) for ids in prompts] if rules else []
        # The API allows several greedy answers, though they are all alike.
        counts = [samples] if options["sampling"].temperature else [1] * samples
        sequences = [sequence for best_of in best_ofs for sequence in best_of.answers] or [
            sequence
            for ids in prompts
            for count in counts
            for sequence in task.sequences(ids, count, **options)
        ]
    except BundleError as error:
        raise Refusal(400, str(error), "invalid_value", key) from None
    return Order(
        sequences,
        choices=samples * len(prompts),
        prompt_tokens=sum(map(len, prompts)),
        samples=len(sequences) // len(prompts),
        stream=stream,
        stream_usage=stream_usage,
        logprobs=options["logprobs"] is not None,
        best_ofs=best_ofs,
        explain=explain,
    )


def _encoded(task: CausalLMRunner, prompt: Any, key: str) -> list[int]:
    """Tokenizing a whole body takes seconds and hundreds of megabytes, so a far too long one ends early."""
    context, tokens = task.longest_prompt, 0

    def too_long(count: object) -> Refusal:
        message = f"the prompt has {count} tokens, and this model's context holds {context}; shorten it"
        return Refusal(400, message, "context_length_exceeded", key)

    if key == "messages" and len(prompt) > context:
        raise too_long(f"over {context}")
    text = "".join(message["content"] for message in prompt) if key == "messages" else prompt
    if isinstance(text, str) and task.tokenizer and len(text) > (most := _FAR_PAST * context):
        for start in range(0, len(text), _SLICE):
            tokens += len(
                task.tokenizer.encode(text[start : start + _SLICE], False, as_text=key == "messages")
            )
            if tokens > most:
                raise too_long(f"over {most}")
    if len(ids := task.encode(prompt)) > context:
        raise too_long(len(ids))
    return ids


def _selection(fields: Fields, samples: int, drawn: int, sampling: Sampling) -> tuple[Rules | None, bool]:
    """The rules, if there is a choice to make; and whether to explain it."""
    given = fields.get("selection", dict, default={})
    explain = fields.child("selection").get("explain", bool, default=False)
    if drawn == samples and not given:
        return None, False
    if drawn > 1 and not sampling.temperature:
        fields.refuse("temperature", "and top_p must be above 0 with best_of, or every candidate is the same")
    try:
        rules = Rules.of({k: value for k, value in given.items() if k != "explain" and value is not None})
    except BundleError as error:
        raise Refusal(400, str(error), "invalid_value", "selection") from None
    if samples > 1 and rules.energy_budget_j < math.inf:
        fields.refuse("n", "must be 1 under an energy budget, which may pay for only one answer")
    return dataclasses.replace(rules, min_samples=max(rules.min_samples, samples)), explain


def _options(fields: Fields, service: Service, chat: bool) -> dict[str, Any]:
    limit = fields.number("max_tokens", int, 1, default=service.bundle.decoder.max_context if chat else 16)
    if chat:
        limit = fields.number("max_completion_tokens", int, 1, default=limit)
        wanted, logprobs = fields.get("logprobs", bool), fields.number("top_logprobs", int, 0, _MOST_LOGPROBS)
        if logprobs and not wanted:
            fields.refuse("top_logprobs", "needs logprobs to be true")
        logprobs = (logprobs or 0) if wanted else None
    else:
        logprobs = fields.number("logprobs", int, 0, _MOST_LOGPROBS)
    if logprobs is not None and service.bundle.tokenizer is None:
        fields.refuse("logprobs", "needs a tokenizer, and the model came without one; leave it out")
    stop = fields.get("stop", str, list, default=[])
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops):
        fields.refuse("stop", f"must be at most {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
    return {
        "max_new_tokens": limit,
        "sampling": _sampling(fields),
        "stop": stops,
        "ignore_eos": fields.get("ignore_eos", bool, default=False),
        "logprobs": logprobs,
    }


def _sampling(fields: Fields) -> Sampling:
    temperature, top_p = (
        fields.number("temperature", float, 0, 2, default=1.0),
        fields.number("top_p", float, 0, 1),
    )
    top_k, seed = fields.number("top_k", int, 0), fields.get("seed", int)
    if not temperature or top_p == 0:
        return Sampling()
    return Sampling(temperature, top_k, top_p, None if seed is None else seed % 2**64)


def _messages(fields: Fields) -> list[dict[str, str]]:
    if not fields.need("messages", list):
        fields.refuse("messages", "is empty; give at least one")
    return [_message(message) for message in fields.children("messages")]


def _message(message: Fields) -> dict[str, str]:
    if (role := message.need("role", str)) not in _ROLES:
        message.refuse("role", f"must be one of {', '.join(_ROLES)}")
    content = message.need("content", str, list)
    if isinstance(content, list):
        parts = message.children("content")
        for part in parts:
            if part.need("type", str) != "text":
                part.refuse("type", "must be text: this model reads nothing else")
        content = "".join(part.need("text", str) for part in parts)
    message.refuse_others({"name": None, "refusal": None, "annotations": None, "tool_calls": ([],)})
    return {"role": _ROLES[role], "content": content}


def _prompts(fields: Fields) -> list[str | list[int]]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompt = fields.need("prompt", str, list)
    prompts = [prompt] if isinstance(prompt, str) or is_ids(prompt) else prompt
    if not all(isinstance(item, str) or is_ids(item) for item in prompts):
        fields.refuse("prompt", "must be a string, an array of token ids, or an array of either")
    return prompts
