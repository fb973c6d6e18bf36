"""Text to token ids and back: the tokenizer, the chat template, streaming and stop strings."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .errors import BundleError, require
from .manifest import Decoder

Message = Mapping[str, str]  # a role and its content


class Tokenizer:
    def __init__(self, folder: Path, decoder: Decoder) -> None:
        assert decoder.tokenizer is not None
        self._folder, self._decoder = folder, decoder
        self._library = require("tokenizers")
        self._tokenizer = self._library.Tokenizer.from_file(str(folder / decoder.tokenizer))
        self._tokenizer.no_truncation()  # a long prompt is refused, never cut short
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BundleError(
                f"the prompt is not valid UTF-8 at character {error.start}; convert it first"
            ) from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if self._decoder.chat_template is None:
            raise BundleError("this model has no chat template; give a plain prompt, without --chat")
        source = (self._folder / self._decoder.chat_template).read_text(encoding="utf-8")
        return self.encode(_render(source, messages, self._decoder.special_tokens), add_special_tokens=False)

    def stream(self) -> "TextStream":
        return TextStream(self._tokenizer, self._library.decoders.DecodeStream(skip_special_tokens=True))


class TextStream:
    """Gives pieces that join to the text of all the tokens."""

    def __init__(self, tokenizer: Any, decoder: Any) -> None:
        self._tokenizer, self._decoder = tokenizer, decoder
        self._seen: list[int] = []
        self._sent = 0

    def push(self, token: int, last: bool) -> str:
        """A character split over tokens waits until it is whole, or until the last token."""
        self._seen.append(token)
        if last:
            return self._tokenizer.decode(self._seen, skip_special_tokens=True)[self._sent :]
        piece = self._decoder.step(self._tokenizer, token) or ""
        self._sent += len(piece)
        return piece


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever could still begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        if not all(stops):
            raise BundleError("a stop string is empty, and would end every answer at once; remove it")
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, piece: str, last: bool) -> str:
        if not self._stops:
            return piece
        held = self._held + piece
        if matches := [held.index(stop) for stop in self._stops if stop in held]:
            self.found = True
            return held[: min(matches)]
        open_ends = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
        safe = len(held) if last else next(open_ends, len(held))
        self._held = held[safe:]
        return held[:safe]


def _render(source: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """In a sandbox, since the template came with the model; otherwise as transformers renders it."""
    jinja2 = require("jinja2")

    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    environment = require("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    # transformers' own tag marks the assistant's text for training, and prints its body unchanged.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    try:
        return environment.from_string(source).render(
            messages=messages, add_generation_prompt=True, **special_tokens
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise BundleError(f"the model's chat template refuses these messages: {error}") from error
