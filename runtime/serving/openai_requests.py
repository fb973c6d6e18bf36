"""From the body of a request in OpenAI's API to the sequences that it asks for."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..chat.grammar import ToolSchemaError
from ..chat.prompts import ChatPrompt, Conversation, chat_prompt
from ..errors import BundleError, ContextError, GrammarError
from ..generation.best_of.rules import Rules
from ..inputs.infill import infill_prompt, infill_stops
from ..inputs.pictures import spelt_out
from ..inputs.tokenizer import Tokenizer
from ..sampling_params import BAN, Sampling
from ..tasks.causal_lm import NO_IMAGES, CausalLMRunner, ModelPrompt
from ..tasks.vision_lm import VisionLMRunner
from .conversations import read_chat, read_schema
from .generations import Order
from .requests import Fields, Refusal
from .service import Service

_MOST_LOGPROBS, _MOST_STOPS, _LONGEST_STOP = 20, 64, 256
_SLICE = 8192  # characters
_FAR_PAST = 4  # times the context: a template may leave parts of the earlier turns out
# Fields that change nothing here: at any value, or at those that ask for nothing.
HARMLESS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(("user", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity")),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "keep_alive")),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("echo", "store"), (False,)),
    "parallel_tool_calls": None,
    "cache_prompt": (True,),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "function_call": ("none", "auto"),
    # Other servers' settings, which the same clients send: how to load a model, and samplers that are off.
    **dict.fromkeys(("use_mmap", "use_mlock", "num_batch", "num_thread", "num_gpu")),
    **dict.fromkeys(("mirostat_eta", "mirostat_tau")),
    **dict.fromkeys(("mirostat", "min_tokens"), (0,)),
    **dict.fromkeys(("tfs_z", "typical_p"), (1,)),
    "skip_special_tokens": (True,),
}


@dataclass(frozen=True)
class Asked:
    """An order, with what its reply needs."""

    order: Order
    chat: ChatPrompt | None = None
    echoes: Sequence[str] = ()  # each prompt's text, if its answers begin with it

    @property
    def warnings(self) -> dict[str, list[str]]:
        """The reply's field for what the request asked and could not get, if there is any."""
        return {"warnings": [self.chat.warning]} if self.chat and self.chat.warning else {}


def read_chat_completion(service: Service, fields: Fields) -> Asked:
    wanted, logprobs = fields.get("logprobs", bool), fields.number("top_logprobs", int, 0, _MOST_LOGPROBS)
    if logprobs and not wanted:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    context = service.bundle.decoder.max_context
    limit = read_limit(
        fields, "max_completion_tokens", read_limit(fields, "max_tokens", context, context), context
    )
    plan, chat = AnswerOptions(service, fields, limit, (logprobs or 0) if wanted else None), read_chat(fields)
    fields.refuse_others(HARMLESS)
    return plan.chat(chat, "messages", "response_format")


def read_completion(service: Service, fields: Fields) -> Asked:
    task, echo = service.bundle.language_model, fields.get("echo", bool, default=False)
    logprobs = fields.get("logprobs", int, bool)
    if logprobs is not None:
        plain = isinstance(logprobs, bool)
        logprobs = (0 if logprobs else None) if plain else fields.number("logprobs", int, 0, _MOST_LOGPROBS)
    limit = read_limit(fields, "max_tokens", 16, task.decoder.max_context, least=0 if echo else 1)
    plan, given, suffix = (
        AnswerOptions(service, fields, limit, logprobs),
        _prompts(fields),
        fields.get("suffix", str),
    )
    form = fields.child("response_format")
    options = {"json_schema": read_schema(form, form.child("json_schema"))}
    fields.refuse_others(HARMLESS)
    plan.check_size(len(given), "prompt")
    if suffix and (echo or not all(isinstance(each, str) for each in given) or task.tokenizer is None):
        fields.refuse("suffix", "needs a prompt of text, and no echo")
    prompts = []
    for prompt in given:
        with _refusing("suffix" if suffix else "prompt"):
            if isinstance(prompt, str):
                _check_roughly(task, prompt + (suffix or ""), "prompt")
            if suffix and task.tokenizer:
                prompts.append(infill_prompt(task.tokenizer, str(prompt), suffix))
                options["stop"] = [*plan.options["stop"], *infill_stops(task.tokenizer)]
            else:
                prompts.append(task.encode(prompt))
    if echo and (logprobs is not None or not limit):
        options["prompt_logprobs"] = logprobs or 0
    order = plan.order(prompts, options, "prompt", "response_format")
    return Asked(order, echoes=[_spelt(task, prompt) for prompt in given] if echo else ())


class AnswerOptions:
    """The fields that every route shares: how many answers, how they are sampled, and how they are sent."""

    def __init__(self, service: Service, fields: Fields, limit: int, logprobs: int | None) -> None:
        self._service, self._task = service, service.bundle.language_model
        service.check_name(fields.get("model", str))
        if logprobs is not None and self._task.tokenizer is None:
            fields.refuse("logprobs", "needs a tokenizer, and the model came without one; leave it out")
        self._samples = fields.number("n", int, 1, default=1)
        self._drawn = fields.number("best_of", int, self._samples, default=self._samples)
        sampling = _sampling(fields, self._task, needs_variety=self._drawn > self._samples)
        self._rules, self._explain = _selection(fields, self._samples, self._drawn, sampling)
        self._stream = fields.get("stream", bool, default=False)
        self._stream_usage = fields.child("stream_options").get("include_usage", bool, default=False)
        self.options: dict[str, Any] = {
            "max_new_tokens": limit,
            "sampling": sampling,
            "stop": _stops(fields),
            "ignore_eos": fields.get("ignore_eos", bool, default=False),
            "logprobs": logprobs,
        }

    def check_size(self, prompts: int, key: str) -> None:
        cause = "best_of" if self._drawn > self._samples else "n" if self._samples > 1 else key
        self._service.check_size(prompts * self._drawn, cause)

    def chat(self, chat: Conversation, key: str, format_key: str) -> Asked:
        """`key` names the messages in the request, and `format_key` the schema."""
        task, tokenizer = self._task, self._task.tokenizer
        self.check_size(1, key)
        if tokenizer is None or tokenizer.chat_template is None:
            message = "this model has no chat template; send a plain prompt to /v1/completions"
            raise Refusal(400, message, "invalid_value", key)
        if len(chat.messages) > task.longest_prompt:
            raise _too_long(task, f"over {task.longest_prompt}", key)
        grammar_key = format_key if chat.schema is not None and not chat.must_call else "tools"
        with _refusing(key, grammar_key):
            texts = [each["content"] for each in chat.messages]
            calls = [each["tool_calls"] for each in chat.messages if "tool_calls" in each]
            _check_roughly(
                task, "".join([*texts, *(json.dumps(each, ensure_ascii=False) for each in calls)]), key
            )
            prompt, given = _prompt_of(chat, task, tokenizer)
        return Asked(self.order([given], prompt.options, key, grammar_key), prompt)

    def order(
        self, prompts: Sequence[list[int] | ModelPrompt], more: dict[str, Any], key: str, grammar_key: str
    ) -> Order:
        task, rules, samples, options = self._task, self._rules, self._samples, self.options | more
        lengths = [len(each.ids if isinstance(each, ModelPrompt) else each) for each in prompts]
        if (longest := max(lengths)) > task.longest_prompt:
            raise _too_long(task, longest, key)
        with _refusing(key, grammar_key):
            best_ofs = [task.best_of(ids, self._drawn, rules, **options) for ids in prompts] if rules else []
            # The API allows several greedy answers, though they are all alike.
            counts = [samples] if options["sampling"].temperature else [1] * samples
            sequences = [sequence for best_of in best_ofs for sequence in best_of.answers] or [
                sequence
                for ids in prompts
                for count in counts
                for sequence in task.sequences(ids, count, **options)
            ]
        return Order(
            sequences,
            choices=samples * len(prompts),
            prompt_tokens=sum(lengths),
            samples=len(sequences) // len(prompts),
            stream=self._stream,
            stream_usage=self._stream_usage,
            logprobs=options["logprobs"] is not None,
            best_ofs=best_ofs,
            explain=self._explain,
        )


def _prompt_of(
    chat: Conversation, task: CausalLMRunner, tokenizer: Tokenizer
) -> tuple[ChatPrompt, list[int] | ModelPrompt]:
    """Also as the task takes it: with its images, if it has any."""
    if not chat.images:
        return (prompt := chat_prompt(chat, tokenizer, task.decoder)), prompt.ids
    if not isinstance(task, VisionLMRunner):
        raise BundleError(NO_IMAGES)
    read = task.read_pictures(chat.images)
    prompt = chat_prompt(chat, tokenizer, task.decoder, functools.partial(spelt_out, task.vision, read))
    return prompt, task.with_pictures(prompt.ids, read)


@contextlib.contextmanager
def _refusing(key: str, grammar_key: str | None = None) -> Iterator[None]:
    """Turns what the runtime refuses into status 400, with the field that caused it."""
    try:
        yield
    except RecursionError:
        raise Refusal(400, "the request is nested too deeply; flatten it", "invalid_value", key) from None
    except ContextError as error:
        raise Refusal(400, str(error), "context_length_exceeded", key) from None
    except BundleError as error:
        cause = "tools" if isinstance(error, ToolSchemaError) else grammar_key
        raise Refusal(
            400, str(error), "invalid_value", cause if isinstance(error, GrammarError) else key
        ) from None


def read_limit(fields: Fields, key: str, default: int, context: int, least: int = 1) -> int:
    """A limit on new tokens. Clients of other servers write -1 for none, and -2 for the whole context."""
    return context if fields.get(key, int) in (-1, -2) else fields.number(key, int, least, default=default)


def _too_long(task: CausalLMRunner, count: object, key: str) -> Refusal:
    message = (
        f"the prompt has {count} tokens, and this model's context holds {task.longest_prompt}; shorten it"
    )
    return Refusal(400, message, "context_length_exceeded", key)


def _check_roughly(task: CausalLMRunner, text: str, key: str) -> None:
    """Tokenizing a whole body takes seconds and hundreds of megabytes, so a far too long one ends early."""
    tokens, most = 0, _FAR_PAST * task.longest_prompt
    if task.tokenizer and len(text) > most:
        for start in range(0, len(text), _SLICE):
            tokens += len(task.tokenizer.encode(text[start : start + _SLICE], False, as_text=key != "prompt"))
            if tokens > most:
                raise _too_long(task, f"over {most}", key)


def _spelt(task: CausalLMRunner, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    if task.tokenizer is None:
        return "".join(f"{token}," for token in prompt)  # as its answer will be
    text = task.tokenizer.stream(shown=task.tokenizer.special)
    return "".join(text.push(token, place == len(prompt)) for place, token in enumerate(prompt, 1))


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


def _stops(fields: Fields) -> list[str]:
    stop = fields.get("stop", str, list, default=[])
    stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
    if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and len(s) <= _LONGEST_STOP for s in stops):
        fields.refuse("stop", f"must be at most {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters")
    return stops


def _sampling(fields: Fields, task: CausalLMRunner, needs_variety: bool) -> Sampling:
    """What the request leaves unset follows the model's generation config."""
    with _refusing("model"):
        usual = task.settings.temperature
    if (temperature := fields.number("temperature", float, 0, 2)) is None:
        temperature = 1.0 if usual is None or (needs_variety and not usual) else usual
    top_p, min_p = (fields.number(key, float, 0, 1) for key in ("top_p", "min_p"))
    top_k, seed = fields.number("top_k", int, -1), fields.get("seed", int)
    repetition = fields.number("repeat_penalty", float, 0.01, 100)  # as llama.cpp spells it
    penalties = {
        **{key: fields.number(key, float, -2, 2, 0.0) for key in ("presence_penalty", "frequency_penalty")},
        "repetition_penalty": fields.number("repetition_penalty", float, 0.01, 100, repetition),
        "logit_bias": _biases(fields.child("logit_bias"), task.decoder.vocabulary),
    }
    if not temperature or top_p == 0:
        return Sampling(**penalties)
    seed = None if seed is None else seed % 2**64
    return Sampling(temperature, top_k and max(top_k, 0), top_p, seed, min_p, **penalties)


def _biases(given: Fields, vocabulary: int) -> dict[int, float]:
    for key in given.given:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocabulary):
            given.refuse(key, f"must be a token id, from 0 to {vocabulary - 1}")
    return {int(key): given.number(key, float, BAN, -BAN) for key in given.given}


def _prompts(fields: Fields) -> list[str | list[int]]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompt = fields.need("prompt", str, list)
    prompts = [prompt] if isinstance(prompt, str) or is_ids(prompt) else prompt
    if not all(isinstance(item, str) or is_ids(item) for item in prompts):
        fields.refuse("prompt", "must be a string, an array of token ids, or an array of either")
    return prompts
