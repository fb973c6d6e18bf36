"""Text to token ids and back: the tokenizer, the chat template, streaming and stop strings."""

import datetime
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..errors import BundleError, require
from ..manifest import Decoder

Message = Mapping[str, str]  # a role and its content
# A byte-level vocabulary spells each unprintable byte with a character from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_LEVEL |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, folder: Path, decoder: Decoder) -> None:
        assert decoder.tokenizer is not None
        self._folder, self._decoder = folder, decoder
        self._library = require("tokenizers")
        self._tokenizer = self._load()

    def encode(self, text: str, add_special_tokens: bool = True, as_text: bool = False) -> list[int]:
        """With `as_text`, the spelling of a special token is only its characters."""
        tokenizer = self._literal if as_text and self._specials_in(text) else self._tokenizer
        return tokenizer.encode(_checked(text), add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template gives special tokens: a message cannot end its turn and speak as the system."""
        if self._decoder.chat_template is None:
            raise BundleError("this model has no chat template; give a plain prompt, without --chat")
        source = (self._folder / self._decoder.chat_template).read_text(encoding="utf-8")
        spelt: dict[str, str] = {}  # by the mark that stands for it while the template runs
        marked = [{key: self._marked(item, spelt) for key, item in each.items()} for each in messages]
        text = _checked(_render(source, marked, self._decoder.special_tokens))
        if not spelt:
            return self.encode(text, add_special_tokens=False)
        ids, start, marks = [], 0, re.compile("|".join(spelt))
        for token, begin, end in [*self._specials_in(text), (None, len(text), len(text))]:
            between = marks.sub(lambda mark: spelt[mark[0]], text[start:begin])
            ids += self._literal.encode(between, add_special_tokens=False).ids
            ids += [] if token is None else [token]
            start = end
        return ids

    def bytes_of(self, token: int) -> bytes:
        """As it reads after other text. It may be only a part of a character."""
        once, twice = (self._tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        name = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" in once and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if "\ufffd" in once and all(character in _BYTE_LEVEL for character in name):
            return bytes(_BYTE_LEVEL[character] for character in name)
        return twice[len(once) :].encode()

    def stream(self) -> "TextStream":
        return TextStream(self._tokenizer, self._library.decoders.DecodeStream(skip_special_tokens=True))

    def _load(self) -> Any:
        tokenizer = self._library.Tokenizer.from_file(str(self._folder / str(self._decoder.tokenizer)))
        tokenizer.no_truncation()  # a long prompt is refused, never cut short
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _literal(self) -> Any:
        """A second copy, since switching the first would race with the threads that use it."""
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _special(self) -> set[int]:
        return {
            number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special
        }

    def _specials_in(self, text: str) -> list[tuple[int, int, int]]:
        """Each with where it begins and ends."""
        found = self._tokenizer.encode(_checked(text), add_special_tokens=False)
        return [(i, *span) for i, span in zip(found.ids, found.offsets, strict=True) if i in self._special]

    def _marked(self, item: Any, spelt: dict[str, str]) -> Any:
        if isinstance(item, Mapping):
            return {key: self._marked(part, spelt) for key, part in item.items()}
        if isinstance(item, list):
            return [self._marked(part, spelt) for part in item]
        if not isinstance(item, str):
            return item
        parts, start, marks = [], 0, {text: mark for mark, text in spelt.items()}
        for _, begin, end in self._specials_in(item):
            mark = marks.setdefault(item[begin:end], os.urandom(12).hex())
            spelt[mark] = item[begin:end]
            parts += [item[start:begin], mark]
            start = end
        return "".join([*parts, item[start:]])


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BundleError(
            f"the prompt is not valid UTF-8 at character {error.start}; convert it first"
        ) from error
    return text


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
        given = [{key: item for key, item in message.items() if item is not None} for message in messages]
        return environment.from_string(source).render(
            messages=given, tools=None, documents=None, add_generation_prompt=True, **special_tokens
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise BundleError(f"the model's chat template refuses these messages: {error}") from error
