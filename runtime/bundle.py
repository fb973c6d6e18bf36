"""A bundle's Python interface."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import BundleError, require
from .executor.base import Executor
from .executor.pipeline import Pipeline
from .format.manifest import FILE, DecoderEntry, read_manifest
from .generation.budget import CacheBudget, slots_within
from .generation.sampling import Sampling
from .generation.scheduler import Scheduler
from .generation.sequence import Completion, Request, TokenSequence, check_prompt
from .generation.settings import GenerationSettings
from .generation.speculation.draft import DraftModel
from .generation.speculation.pacing import PassCosts
from .hosts.parts import files_for
from .inputs import feeds
from .inputs.feeds import Speech
from .inputs.texts import Texts
from .inputs.tokenizer import Message, Tokenizer
from .integrity.files import Files
from .integrity.first_start import check_once
from .integrity.watch import WeightsWatch
from .links import Links

if TYPE_CHECKING:
    from .generation.best_of.request import Selection
    from .hosts.launcher import Launcher
    from .inputs.images import Guess
    from .telemetry.energy import Energy

Prompt = str | Sequence[int] | Sequence[Message] | Speech | Mapping[str, Any]
MOST_SLOTS = 16  # unless the plan or the caller asks for more


class Generation:
    """Iterate over it for the text as it comes; `result()` runs it to its end."""

    def __init__(self, sequence: TokenSequence, pieces: Iterator[str], devices: list[str]) -> None:
        self._sequence, self._pieces, self._devices = sequence, pieces, devices

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def result(self) -> Completion:
        for _ in self._pieces:
            pass
        return self._sequence.completion(self._devices)


class Bundle:
    """Serves one call at a time.

    `slots` is how many sequences it holds at once. Left out, it starts at one and grows as batches need,
    within the memory that the plan counts for caches. `within_plan` holds a given number to that memory too.
    `links` matter only to a bundle with stages on other hosts.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        slots: int | None = None,
        links: Links | None = None,
        within_plan: bool = False,
    ) -> None:
        if slots is not None and slots < 1:
            raise BundleError(f"slots is {slots}; it must be 1 or more")
        self.folder, self._slots, self._grows = Path(folder), slots or 1, slots is None
        self.manifest = read_manifest(self.folder)
        self.files = Files(self.folder, files_for(self.folder, self.manifest, None))
        self.watch = WeightsWatch(self.files)
        self.links, deployment = links or Links(), self.manifest.deployment
        if (self.links.ray or self.links.replicas > 1) and not (deployment and deployment.hosts):
            raise BundleError(
                "Ray and replicas need workers; give a device a `host` in the target, and compile"
            )
        self._within_plan = within_plan or self._grows
        if within_plan:
            self._slots = min(self._slots, slots_within(self.manifest, self.overlap, self._slots))
        self._launcher: Launcher | None = None
        self._budget: CacheBudget | None = None  # None while each slot may hold a full context
        self._energies: dict[str, Energy] = {}
        self._costs = PassCosts()
        self._current: Scheduler | None = None
        self._devices: list[str] = []  # that have run the current batch

    @functools.cached_property
    def pipeline(self) -> Executor:
        """Loaded on first use, so that a bad request is refused at once."""
        with contextlib.ExitStack() as unwinding:
            with self.files.reading():
                self.watch.start()
                pipeline = unwinding.enter_context(contextlib.closing(self._load()))
                check_once(self, pipeline)
            unwinding.pop_all()
        shared = self._within_plan and self._slots > self.overlap
        self._budget = CacheBudget(self.manifest, self.overlap) if shared else None
        return pipeline

    def _load(self) -> Executor:
        folder = self.files.folder
        if self.manifest.deployment is None:
            return Pipeline(folder, self.manifest, self._slots)
        from .supervision.start import supervised

        if self.links.ray and not self._launcher:
            require("zmq")
            from .hosts.launcher import Launcher

            self._launcher = Launcher(folder, self.manifest.deployment, self.links)
        return supervised(folder, self.manifest, self._slots, (self._launcher or self).links)

    @property
    def overlap(self) -> int:
        """The requests that its stages can work on at the same time."""
        return self.manifest.overlap * self.links.replicas

    def close(self) -> None:
        """Lets go of its workers, for another runner to use. A `with` block ends in this."""
        self._take_over()
        self._unload()
        if self._launcher:
            self._launcher.close()
        self._launcher = None

    def __enter__(self) -> "Bundle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def draft(self) -> DraftModel | None:
        if self.decoder.draft is None:
            return None
        with self.files.reading():  # its files are among this bundle's, and it cannot change an answer
            bundle = Bundle(self.files.folder / self.decoder.draft)
            return DraftModel(bundle._load(), bundle.decoder)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.decoder.tokenizer:
            return None
        with self.files.reading(self.decoder.tokenizer, self.decoder.chat_template):
            return Tokenizer(self.files.folder, self.decoder)

    @functools.cached_property
    def labels(self) -> Sequence[str]:
        from .inputs.images import form_of, labels_of

        with self.files.reading(form_of(self.manifest).labels):
            return labels_of(self.files.folder, self.manifest)

    @functools.cached_property
    def settings(self) -> GenerationSettings:
        return GenerationSettings.of(self.decoder)

    @property
    def decoder(self) -> DecoderEntry:
        if self.manifest.decoder is None:
            raise BundleError("this model does not generate text; use `infer`")
        return self.manifest.decoder

    def infer(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        """The model's outputs, in their order. A decoder takes `input_ids` and gives every token's logits."""
        with self.watch:
            return self._infer({**(arrays or {}), **named})

    def _infer(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        if self.manifest.decoder is None:
            conformed = feeds.conform(self.manifest, given)
            return self.pipeline.forward(conformed)
        if self.manifest.encoder:
            from .seq2seq import scoring

            pairs, rows = scoring.pairs(self.manifest, given), []
            self._take_over()
            for source, sequence in pairs:
                self.pipeline.encode(0, source)
                rows.append(self.pipeline.prefill(0, sequence, every_row=True))
            return {"logits": np.stack(rows)}
        ids = np.asarray(given.pop("input_ids", ()))
        if (
            not np.all(given.pop("attention_mask", 1))
            or given
            or ids.ndim != 2
            or not ids.size
            or ids.dtype.kind not in "iu"
        ):
            raise BundleError(
                "this model takes input_ids=int64[batch,tokens], without padding, and nothing else"
            )
        for row in ids.tolist():
            check_prompt(self.decoder, row)
        self._take_over()
        return {"logits": np.stack([self.pipeline.prefill(0, row, every_row=True) for row in ids.tolist()])}

    def infer_many(
        self, requests: Iterable[Mapping[str, Any]], in_flight: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """`infer` for each request, in order. Stages overlap on up to `in_flight`; by default, as planned."""
        count = self.overlap if in_flight is None else in_flight
        _check_count("in_flight", count)
        if isinstance(requests, Mapping):
            raise BundleError("infer_many takes a sequence of requests; put this one in a list")
        if count == 1 or self.manifest.decoder:
            return map(self.infer, requests)
        from .generation.overlap import frames

        def conformed(request: Mapping[str, Any]) -> dict[str, np.ndarray]:
            self.watch.check()
            return feeds.conform(self.manifest, request)

        def trusted(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            self.watch.check()
            return outputs

        return map(trusted, frames(self.pipeline, map(conformed, requests), count))

    def preprocess(self, image: Any) -> dict[str, np.ndarray]:
        """What `infer` takes for a path or a `PIL.Image`."""
        from .inputs.images import as_input

        return as_input(self.manifest, image)

    def tokenize(
        self, texts: str | Sequence[str], pairs: str | Sequence[str] | None = None, truncate: bool = False
    ) -> dict[str, np.ndarray]:
        """What a text encoder's `infer` takes. `pairs` are the second texts, as for a cross-encoder."""
        return self._texts.as_inputs(texts, pairs, truncate)

    @functools.cached_property
    def _texts(self) -> Texts:
        with self.files.reading(self.manifest.text.tokenizer if self.manifest.text else None):
            return Texts(self.files.folder, self.manifest)

    def classify(self, image: Any, top: int = 5) -> "list[Guess]":
        """The classes that score highest for a path or a `PIL.Image`, best first."""
        from .inputs.images import best, form_of

        _check_count("top", top)
        return best(form_of(self.manifest), self.infer(self.preprocess(image)), self.labels, top)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Takes the options of `answers`, and waits for the end."""
        return self.stream(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """Takes the options of `answers`."""
        (sequence,) = self.answers(prompt, 1, **options)
        batch = self.batch(1, draft=sequence.request.speculation)
        batch.add([sequence])
        return Generation(sequence, _pieces(batch, sequence), self._devices)

    def generate_batch(self, prompts: Sequence[Prompt], samples: int = 1, **options: Any) -> list[Completion]:
        """The samples of the first prompt, then those of the second, and so on."""
        if isinstance(prompts, str | Mapping | Speech):
            raise BundleError("generate_batch takes a list of prompts; put this one in a list")
        sequences = [sequence for prompt in prompts for sequence in self.answers(prompt, samples, **options)]
        batch = self.batch(len(sequences), draft=len(sequences) == 1 and sequences[0].request.speculation)
        batch.add(sequences)
        while batch:
            batch.step()
        return [sequence.completion(self._devices) for sequence in sequences]

    def best_of(
        self,
        prompt: Prompt,
        count: int,
        select: Mapping[str, Any] | None = None,
        meter: str = "auto",
        **options: Any,
    ) -> "Selection":
        """Draws up to `count` answers, and chooses one. `select` holds settings of the choice."""
        from .generation.best_of.request import BestOfN, hold
        from .generation.best_of.rules import Rules

        best_of = BestOfN.of(self, prompt, count, Rules.of(select or {}), **options)
        return hold(best_of, self, self.energy(meter))

    def energy(self, meter: str) -> "Energy":
        """A new count, or the last one if the manifest that it would read is now another bundle's."""
        from .telemetry.energy import open_energy

        if meter not in self._energies or self.files.is_intact(FILE):
            with self.files.reading(FILE):
                self._energies[meter] = open_energy(self.files.folder, self.manifest, meter)
        return self._energies[meter]

    def answers(
        self,
        prompt: Prompt,
        samples: int = 1,
        *,
        max_new_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        keep_logits: bool = False,
        speculation: bool | None = None,
        logprobs: int | None = None,
        generation_config: bool = True,
    ) -> list[TokenSequence]:
        """Checks a request, and returns its samples, ready to join a batch.

        `prompt` is text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`.
        An encoder-decoder also takes `Speech`, or its encoder's array by name.
        `speculation` defaults to the manifest's. Without `generation_config`, the model's own is left out.
        """
        decoder, encoder, sampling, source = self.decoder, self.manifest.encoder, sampling or Sampling(), None
        if encoder:
            from .seq2seq.decoder_prompt import Forcing
            from .seq2seq.encoder_input import EncoderInput

            source = EncoderInput.of(self.manifest, prompt, self.encode, lambda: self._filters)
        ids = source.opening if source else self.encode(prompt)
        check_prompt(decoder, ids)
        settings = self.settings if generation_config else GenerationSettings()
        count = (settings.max_new_tokens or decoder.new_tokens) if max_new_tokens is None else max_new_tokens
        _check_count("max_new_tokens", count)
        _check_count("samples", samples)
        if encoder and generation_config:
            settings = Forcing.beside(settings, encoder, count)
        if logprobs != 0 and logprobs is not None:
            _check_count("logprobs", logprobs)
        if samples > 1 and not sampling.temperature:
            raise BundleError(
                "every sample is the same at temperature 0, which is greedy; give a temperature"
            )
        if stop:
            self._need_tokenizer("stop strings")
        stops, eos_ids = [stop] if isinstance(stop, str) else stop, () if ignore_eos else decoder.eos_ids
        speculation = decoder.speculation if speculation is None else speculation
        request = Request(
            ids, count, sampling, stops, eos_ids, keep_logits, speculation, logprobs, settings, source=source
        )
        return [
            TokenSequence(request, sample, decoder.max_context, self.tokenizer) for sample in range(samples)
        ]

    def batch(self, size: int = MOST_SLOTS, draft: bool = True, reuse: bool = False) -> Scheduler:
        """An empty batch for about `size` answers at once. It takes the cache over from any earlier one.

        With `reuse`, a prompt skips whatever beginning it shares with an earlier answer in this batch.
        """
        self._take_over()
        # An engine's slots are fixed when it loads. Unused ones take no memory, so it reloads only once.
        # If the folder no longer holds this bundle, answers take turns in the slots that there are.
        if self._grows and min(size, self._most_slots) > self._slots and self.files.is_intact():
            self._slots = self._most_slots
            self._unload()
        self._devices = self.pipeline.track_devices()
        parts = (self.pipeline, self._costs, self.draft if draft else None)
        replicas = self.links.replicas
        options: dict[str, Any] = {"reuse": reuse, "budget": self._budget, "watch": self.watch}
        if size > 1 and self.overlap > 1 and len(self.pipeline.devices) * replicas > 1:
            from .generation.overlap import PipelinedScheduler

            self._current = PipelinedScheduler(*parts, groups=self.manifest.groups, **options)
        else:
            self._current = Scheduler(*parts, **options)
        return self._current

    def encode(self, prompt: Prompt, as_text: bool = False) -> list[int]:
        """A special token spelt in a plain prompt counts, unless `as_text`. In a chat it never does."""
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

    @functools.cached_property
    def _filters(self) -> np.ndarray:
        assert self.manifest.encoder and self.manifest.encoder.audio
        with self.files.reading(name := self.manifest.encoder.audio.filters):
            return np.load(self.files.folder / name)

    @functools.cached_property
    def _most_slots(self) -> int:
        return slots_within(self.manifest, self.overlap, MOST_SLOTS)

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BundleError(
                f"the model came without a tokenizer, so it cannot take {purpose}; use token ids (--ids)"
            )
        return self.tokenizer

    def _unload(self) -> None:
        if loaded := vars(self).pop("pipeline", None):
            loaded.close()

    def _take_over(self) -> None:
        if self._current is not None:
            self._current.close()
        self._current = None


def _check_count(name: str, number: object) -> None:
    if not isinstance(number, int | np.integer) or number < 1:
        raise BundleError(f"{name} is {number}; it must be a whole number of 1 or more")


def _pieces(batch: Scheduler, sequence: TokenSequence) -> Iterator[str]:
    while not sequence.finish:
        sent = len(sequence.pieces)
        batch.step()
        yield from sequence.pieces[sent:]
