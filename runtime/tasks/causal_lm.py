"""A decoder, which continues a prompt: from text, token ids or a chat to sequences for the scheduler."""

import functools
import operator
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..errors import BundleError, GrammarError, check_count
from ..executor.base import Executor
from ..format.image_tokens import ImageTokens
from ..format.manifest import Manifest
from ..generation.sequence import LogitsProcessor, OpenToken, Request, TokenSequence, check_prompt
from ..generation.settings import GenerationSettings
from ..inputs.feeds import Speech
from ..inputs.tokenizer import Message, Tokenizer
from ..integrity.files import Files
from ..sampling_params import BAN, Sampling
from .base import TaskRunner

if TYPE_CHECKING:
    from ..generation.best_of.request import BestOfN
    from ..generation.best_of.rules import Rules
    from ..generation.grammar.matcher import GrammarCompiler, Matcher

NO_IMAGES = "this bundle reads no images; compile a vision-language model, without --text-only"
Prompt = str | Sequence[int] | Sequence[Message] | Speech | Mapping[str, Any]


class ModelPrompt(NamedTuple):
    """A prompt as the phases take it."""

    ids: list[int]
    encoder_input: np.ndarray | None = None
    open_token: OpenToken | None = None
    processor: LogitsProcessor | None = None
    images: ImageTokens | None = None


class CausalLMRunner(TaskRunner):
    generates = True
    takes_text, takes_audio = True, False  # as a prompt

    def __init__(self, manifest: Manifest, files: Files) -> None:
        super().__init__(manifest, files)
        assert manifest.decoder
        self.decoder, self._compiling = manifest.decoder, threading.Lock()

    @property
    def longest_prompt(self) -> int:
        """In tokens."""
        return self.decoder.max_context

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.decoder.tokenizer:
            return None
        with self.files.reading(self.decoder.tokenizer, self.decoder.chat_template):
            return Tokenizer(self.files.folder, self.decoder)

    def encode(self, prompt: Prompt, as_text: bool = False) -> list[int]:
        """Its token ids. A special token spelt in plain text counts, unless `as_text`; in a chat, never."""
        if isinstance(prompt, str):
            return self._need_tokenizer("text").encode(prompt, as_text=as_text)
        if isinstance(prompt, Speech | Mapping):
            raise BundleError("this model has no encoder for sound or arrays; give --prompt or --ids")
        items: list[Any] = list(prompt) if isinstance(prompt, Iterable) else [None]
        if items and isinstance(items[0], Mapping):
            return self._need_tokenizer("chat").encode_chat(items)
        try:
            return [operator.index(item) for item in items]
        except TypeError as error:
            raise BundleError(
                "a prompt is text, a flat list of token ids, or a list of chat messages"
            ) from error

    def sequences(
        self,
        prompt: Prompt | ModelPrompt,
        samples: int = 1,
        *,
        images: Sequence[Any] = (),
        max_new_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        keep_logits: bool = False,
        speculation: bool | None = None,
        logprobs: int | None = None,
        generation_config: bool = True,
        json_schema: Mapping[str, Any] | bool | None = None,
        prompt_logprobs: int | None = None,
        grammar: str | None = None,
        show_special: Collection[int] = (),
        processor: LogitsProcessor | None = None,
    ) -> list[TokenSequence]:
        """Checks a request, and returns its samples, ready to join a scheduler.

        `prompt` is text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`.
        An encoder-decoder also takes `Speech`, or its encoder's array by name.
        A vision-language model takes `images`: paths, the bytes of files, or `PIL.Image`s.
        `speculation` defaults to the manifest's. Without `generation_config`, the model's own is left out.
        An answer whose `finish` is "eos" fits `json_schema`, or a `grammar` in llguidance's dialect of Lark.
        With `prompt_logprobs`, `max_new_tokens` may be 0.
        """
        decoder, sampling = self.decoder, sampling or Sampling()
        if not isinstance(images, list | tuple):
            raise BundleError("images is a list; put this one in a list")
        given = prompt if isinstance(prompt, ModelPrompt) else self._prompt_with(prompt, images)
        check_prompt(decoder, given.ids)
        settings = self.settings if generation_config else GenerationSettings()
        count = (settings.max_new_tokens or decoder.new_tokens) if max_new_tokens is None else max_new_tokens
        if count != 0 or prompt_logprobs is None:
            check_count("max_new_tokens", count)
        check_count("samples", samples)
        for name, alternatives in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
            if alternatives != 0 and alternatives is not None:
                check_count(name, alternatives)
        if prompt_logprobs is not None and given.encoder_input is not None:
            raise BundleError("an encoder reads this model's prompt, which gets no logprobs; ask for none")
        self._check_bias(dict(sampling.logit_bias))
        if samples > 1 and not sampling.temperature:
            raise BundleError(
                "every sample is the same at temperature 0, which is greedy; give a temperature"
            )
        if stop:
            self._need_tokenizer("stop strings")
        if ignore_eos and (json_schema is not None or grammar is not None):
            raise GrammarError("an answer ends where its schema or grammar does; drop ignore_eos")
        request = Request(
            prompt=given.ids,
            max_new_tokens=count,
            sampling=sampling,
            stop=[stop] if isinstance(stop, str) else stop,
            eos_ids=() if ignore_eos else decoder.eos_ids,
            keep_logits=keep_logits,
            speculation=decoder.speculation if speculation is None else speculation,
            logprobs=logprobs,
            settings=settings,
            encoder_input=given.encoder_input,
            open_token=given.open_token,
            processor=processor or given.processor,
            grammar=self._matcher(json_schema, grammar),
            prompt_logprobs=prompt_logprobs,
            show_special=frozenset(show_special),
            images=given.images or {},
        )
        return [
            TokenSequence(request, sample, decoder.max_context, self.tokenizer) for sample in range(samples)
        ]

    def best_of(self, prompt: Prompt | ModelPrompt, count: int, rules: "Rules", **options: Any) -> "BestOfN":
        """Checks a request for the best of `count` answers. It takes the options of `sequences`."""
        from ..generation.best_of import TEMPERATURE
        from ..generation.best_of.request import BestOfN
        from ..generation.best_of.rules import MOST_CANDIDATES

        if isinstance(count, int) and count > MOST_CANDIDATES:
            raise BundleError(f"the best of {count} is too many; ask for at most {MOST_CANDIDATES}")
        if options.get("max_new_tokens") == 0:
            raise BundleError(
                "answers of 0 tokens leave nothing to choose by; allow a token, or drop best_of"
            )
        if rules.final_answer != "none" and self.tokenizer is None:
            raise BundleError("the model came without a tokenizer, so it writes no final answer; name none")
        options["sampling"] = options.get("sampling") or Sampling(TEMPERATURE if count != 1 else 0.0)
        options["logprobs"] = options.get("logprobs") or 0
        return BestOfN(self.sequences(prompt, count, **options), rules)

    @functools.cached_property
    def settings(self) -> GenerationSettings:
        """The model's generation config."""
        return GenerationSettings.of(self.decoder)

    def sample_prompts(self, count: int, tokens: int | None) -> tuple[list[Any], int]:
        """Made-up prompts, always the same, and the tokens in each: by default, as planned."""
        tokens = tokens or self.decoder.prompt_tokens
        return np.random.default_rng(0).integers(0, self._prompt_vocabulary, (count, tokens)).tolist(), tokens

    def context_for(self, prompt_tokens: int) -> int:
        """How much of the decoder's context a prompt of that length takes."""
        return prompt_tokens

    def conform(self, given: Mapping[str, Any]) -> Arrays:
        rest = dict(given)
        ids = np.asarray(rest.pop("input_ids", ()))
        if not np.all(rest.pop("attention_mask", 1)) or rest or not self._are_ids(ids):
            raise BundleError(
                "this model takes input_ids=int64[batch,tokens], without padding, and nothing else"
            )
        return {"ids": self._checked_rows(ids)}

    def infer(self, executor: Executor, inputs: Arrays) -> Arrays:
        """Every token's logits."""
        return {
            "logits": np.stack([executor.prefill(0, row, every_row=True) for row in inputs["ids"].tolist()])
        }

    def run_known_input(self, executor: Executor, inputs: Arrays) -> Arrays:
        *prompt, last = inputs["ids"].tolist()
        prefilled = executor.step(prompt, [Chunk(0, 0, len(prompt))])
        logits = np.concatenate([prefilled, executor.step([last], [Chunk(0, len(prompt), 1)])])
        executor.free(0)
        return {"logits": logits}

    @property
    def _prompt_vocabulary(self) -> int:
        return self.decoder.vocabulary

    def _prompt_with(self, prompt: Prompt, images: Sequence[Any]) -> ModelPrompt:
        if images or _has_image_part(prompt):
            raise BundleError(NO_IMAGES)
        return self._model_prompt(prompt)

    def _model_prompt(self, prompt: Prompt) -> ModelPrompt:
        return ModelPrompt(self.encode(prompt))

    def _check_bias(self, biases: Mapping[int, float]) -> None:
        vocabulary = self.decoder.vocabulary
        if (last := max(biases, default=0)) >= vocabulary:
            raise BundleError(f"logit_bias has the token id {last}; ids run from 0 to {vocabulary - 1}")
        if sum(bias == BAN for bias in biases.values()) == vocabulary:
            raise BundleError("logit_bias bans every token; leave at least one")

    def _matcher(self, schema: object, grammar: str | None) -> "Matcher | None":
        if schema is not None:
            if grammar is not None:
                raise GrammarError("give a JSON schema or a grammar, and not both")
            from ..generation.grammar.lark import embedded

            grammar = f"start: {embedded(schema)}"
        if grammar is None:
            return None
        with self._compiling:  # a server's threads must not each index the vocabulary
            compiler = self._grammars
        return compiler.compile(grammar)

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from ..generation.grammar.matcher import GrammarCompiler

        return GrammarCompiler(self._need_tokenizer("a JSON schema"), self.decoder)

    @staticmethod
    def _are_ids(ids: np.ndarray) -> bool:
        return ids.ndim == 2 and ids.size > 0 and ids.dtype.kind in "iu"

    def _checked_rows(self, ids: np.ndarray) -> np.ndarray:
        for row in ids.tolist():
            check_prompt(self.decoder, row)
        return ids

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BundleError(
                f"the model came without a tokenizer, so it cannot take {purpose}; use token ids (--ids)"
            )
        return self.tokenizer


def _has_image_part(prompt: object) -> bool:
    messages = prompt if isinstance(prompt, list | tuple) else ()
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return any(isinstance(part, Mapping) and part.get("type") in ("image", "image_url") for part in parts)
