"""One sequence as it grows: what was asked for, its tokens and text so far, and when it ends."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import BundleError
from ..executor.base import check_ids
from ..format.image_tokens import ImageTokens
from ..format.manifest import DecoderEntry
from ..inputs.tokenizer import Tokenizer
from ..sampling_params import Constrained, Sampling, SamplingParams
from .sampling import Sampler
from .scores import masked, penalised
from .settings import GenerationSettings
from .stops import StopStrings

if TYPE_CHECKING:
    from .grammar.matcher import Matcher

# From the scores, the prompt and the new tokens to other scores. It keeps no state, and changes no argument.
LogitsProcessor = Callable[[np.ndarray, Sequence[int], Sequence[int]], np.ndarray]
GRAMMAR_FAILED = "the schema or grammar became too complex to follow amid the answer; simplify it"
_MOST_FORCED = 31  # tokens in one pass; the cache budget leaves a slot that much slack


class OpenToken(NamedTuple):
    """A place in a prompt that the model fills with the likeliest candidate, such as speech's language."""

    position: int
    candidates: list[int]


@dataclass(frozen=True)
class Request:
    prompt: list[int]  # the decoder's
    max_new_tokens: int
    sampling: Sampling
    stop: Sequence[str]
    eos_ids: Collection[int]
    keep_logits: bool
    speculation: bool
    logprobs: int | None = None  # how many alternatives to note beside each token's own
    settings: GenerationSettings = field(default_factory=GenerationSettings)
    encoder_input: np.ndarray | None = None
    open_token: OpenToken | None = None
    processor: LogitsProcessor | None = None
    grammar: "Matcher | None" = None  # at its start
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens
    show_special: Collection[int] = ()  # special tokens whose spelling stays in the text
    images: ImageTokens = field(default_factory=dict)

    @property
    def prompt_tokens(self) -> int:
        """As its user counts them: the encoder's, if that reads tokens."""
        given = self.encoder_input
        return given.size if given is not None and given.dtype.kind == "i" else len(self.prompt)


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before any temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest first
    entropy: float  # in nats

    @staticmethod
    def of(logits: np.ndarray, token: int, count: int) -> "Logprobs":
        shifted = logits - logits.max()
        weights = np.exp(shifted)
        total = float(weights.sum())
        norm = math.log(total)
        # Not `dot`, whose threads would compete with the engine's. A masked token adds 0, not NaN.
        entropy = norm - float(np.einsum("i,i", weights, np.maximum(shifted, -1e4))) / total
        top = np.argpartition(shifted, -min(count, len(logits)))[-count:].tolist() if count else []
        pairs = sorted(((each, float(shifted[each]) - norm) for each in top), key=lambda p: (-p[1], p[0]))
        return Logprobs(token, float(shifted[token]) - norm, pairs, entropy)


@dataclass(frozen=True)
class Choice:
    """The next token. A head on another host makes it there, and sends it in place of the logits."""

    token: int
    logprobs: Logprobs | None = None

    @staticmethod
    def of(token: int, logits: np.ndarray, logprobs: int | None) -> "Choice":
        return Choice(token, None if logprobs is None else Logprobs.of(logits, token, logprobs))


@dataclass(frozen=True)
class Acceptance:
    """How speculation fared."""

    sources: list[str]  # "lookup", "draft" or both
    passes: int  # of the model, over drafted tokens
    drafted: int
    accepted: int
    acceptance: float  # accepted over drafted


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # the new tokens, an end-of-sequence token included
    text: str | None  # None if the bundle has no tokenizer
    finish: str  # "eos", "stop", "length", "context" when the cache is full, or "grammar" if that failed
    first_token_s: float  # measured
    per_token_s: float | None  # measured, over the tokens after the first
    devices: list[str]
    logits: np.ndarray | None  # one row for each new token, if they were asked for
    speculation: Acceptance | None = None  # None if no token was drafted
    logprobs: list[Logprobs] | None = None  # one for each new token, if they were asked for
    prompt_logprobs: list[Logprobs] | None = None  # likewise, for each of the prompt's tokens but the first


def check_prompt(decoder: DecoderEntry, prompt: Sequence[int]) -> None:
    if not prompt:
        raise BundleError("the prompt is empty; give at least one token")
    if len(prompt) > decoder.max_context:
        raise BundleError(
            f"the prompt has {len(prompt)} tokens, and this bundle's context holds {decoder.max_context};"
            " shorten it, or compile with a larger workload.max_context"
        )
    check_ids(prompt, decoder.vocabulary)


class TokenSequence:
    """One sample of a request. A `Scheduler` gives it logits until `finish` is set."""

    def __init__(self, request: Request, sample: int, max_context: int, tokenizer: Tokenizer | None) -> None:
        self.request, self.sampler = request, Sampler(request.settings.completed(request.sampling), sample)
        self.ids: list[int] = []
        self.pieces: list[str] = []  # they join to the text; to the ids, if there is no tokenizer
        self.finish: str | None = None
        # The last token needs no place in the cache.
        self.remaining = min(request.max_new_tokens, max_context + 1 - len(request.prompt))
        self.speculation: Acceptance | None = None
        self.first_token_s = self.last_token_s = 0.0  # since it joined its scheduler
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # of all its tokens but the first
        self.reused_tokens = 0  # of the prompt, that an earlier sequence had left in the cache
        self._logits: list[np.ndarray] = []
        self._tokenizer, self._settings = tokenizer, request.settings.under(request.sampling)
        self._grammar = request.grammar.copy() if request.grammar else None
        continued = request.prompt if request.encoder_input is None else ()
        self._text = tokenizer.stream(continued, request.show_special) if tokenizer else None
        self._stops = StopStrings(request.stop or (() if self._grammar else request.settings.stop_strings))

    @property
    def position(self) -> int:
        """Of its last token, which the model has yet to read."""
        return len(self.request.prompt) + len(self.ids) - 1

    @property
    def per_token_s(self) -> float | None:
        later = len(self.ids) - 1
        return (self.last_token_s - self.first_token_s) / later if later > 0 else None

    @property
    def forced(self) -> list[int]:
        """Its next tokens, where its grammar leaves no choice. One pass reads them, and chooses one more."""
        return self._grammar.forced[: min(self.remaining - 1, _MOST_FORCED)] if self._grammar else []

    @property
    def needs_every_row(self) -> bool:
        """Whether even a forced token needs its logits."""
        return self.request.keep_logits or self.request.logprobs is not None

    def allowed(self, draft: list[int]) -> list[int]:
        """As much of a draft as its grammar allows."""
        return self._grammar.allowed(draft) if self._grammar else draft

    def sampling(self, ahead: Sequence[int] = (), rows: int = 1) -> SamplingParams | Constrained | None:
        """For a chunk of its last token and those `ahead`, of which the last `rows` get logits."""
        if not (self._grammar and self.sampling_params):
            return self.sampling_params
        return Constrained(self.sampling_params, functools.partial(self._grammar.masks, ahead, rows))

    @functools.cached_property
    def sampling_params(self) -> SamplingParams | None:
        """With which another host chooses the same tokens. None if the logits themselves are wanted."""
        request, (sampling, sample) = self.request, self.sampler.seeded
        if request.keep_logits or request.processor:
            return None
        return SamplingParams(
            sampling=sampling,
            sample=sample,
            prompt_tokens=len(request.prompt),
            max_new_tokens=min(request.max_new_tokens, 2**31 - 1),
            logprobs=request.logprobs,
            eos_ids=tuple(request.eos_ids),
            generation_config=request.settings.adjusts,
        )

    def take(self, logits: np.ndarray | Choice) -> int:
        """Chooses the next token, unless that has been done, and returns it."""
        choice = logits if isinstance(logits, Choice) else self._choose(logits)
        self.ids.append(token := choice.token)
        self.remaining -= 1
        if choice.logprobs:
            self.logprobs.append(choice.logprobs)
        if grammar := self._grammar:
            grammar.push(token)
        if grammar.ended if grammar else token in self.request.eos_ids:
            self.finish = "grammar" if grammar and grammar.failed else "eos"
        elif not self.remaining:
            self.finish = "length" if len(self.ids) == self.request.max_new_tokens else "context"
        if self._tokenizer is None or self._text is None:
            piece = f",{token}" if len(self.ids) > 1 else str(token)
        else:
            last = self.finish is not None
            hidden = "" if token in self.request.show_special else self._tokenizer.special_text(token)
            piece = self._stops.push(self._text.push(token, last), last, hidden)
            if self._stops.found:
                self.finish = "stop"
        if piece:
            self.pieces.append(piece)
        return token

    def _choose(self, logits: np.ndarray) -> Choice:
        request = self.request
        scores = self._settings.adjust(
            logits, request.prompt, self.ids, request.eos_ids, request.max_new_tokens
        )
        scores = penalised(scores, request.sampling, self.ids)
        if request.processor:
            scores = request.processor(scores, request.prompt, self.ids)
        if self._grammar:
            scores = masked(scores, logits, self._grammar.mask())
        if request.keep_logits:
            self._logits.append(logits.copy())
        return Choice.of(self.sampler.choose(scores, len(self.ids)), logits, request.logprobs)

    def completion(self, devices: list[str]) -> Completion:
        if self.finish is None:
            raise BundleError("this sequence has not ended; step its scheduler until it has")
        return Completion(
            ids=self.ids,
            text=None if self._text is None else "".join(self.pieces),
            finish=self.finish,
            first_token_s=self.first_token_s,
            per_token_s=self.per_token_s,
            devices=list(devices),
            logits=np.stack(self._logits) if self._logits else None,
            speculation=self.speculation,
            logprobs=None if self.request.logprobs is None else self.logprobs,
            prompt_logprobs=None if self.request.prompt_logprobs is None else self.prompt_logprobs,
        )
