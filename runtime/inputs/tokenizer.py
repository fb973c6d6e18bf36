"""A decoder's tokenizer: prompts and chats to token ids, and ids back to text."""

import functools
import os
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BundleError, require
from ..format.manifest import DecoderEntry
from . import chat_template
from .detokenizer import Detokenizer, fallback_byte

Message = Mapping[str, Any]  # a role and its content
# A byte-level vocabulary spells each unprintable byte with a character from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_LEVEL |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, folder: Path, decoder: DecoderEntry) -> None:
        assert decoder.tokenizer is not None
        self._decoder, self._lock = decoder, threading.Lock()
        # Both are read now, since a later compile may replace the folder.
        self._tokenizer = require("tokenizers").Tokenizer.from_file(str(folder / decoder.tokenizer))
        self.chat_template = decoder.chat_template and (folder / decoder.chat_template).read_text(
            encoding="utf-8"
        )
        self._tokenizer.no_truncation()  # a long prompt is refused, never cut short
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True, as_text: bool = False) -> list[int]:
        """With `as_text`, the spelling of a special token is only its characters."""
        return self._encode(text, add_special_tokens, as_text).ids

    def encode_chat(self, messages: Sequence[Message], finish: Callable[[str], str] = str) -> list[int]:
        """Only the template gives special tokens: a message cannot end its turn and speak as the system.

        `finish` rewrites what the template gives, as to spell out images.
        """
        if (source := self.chat_template) is None:
            raise BundleError("this model has no chat template; give a plain prompt, without --chat")
        render = functools.partial(chat_template.render, source, variables=self._decoder.special_tokens)
        return self.encode_rendered(lambda given: finish(render(given)), chat_template.plain(messages))

    def encode_rendered(self, render: Callable[[Any], str], given: Any) -> list[int]:
        """Encodes `render(given)`. A special token that is spelt in `given`, which is JSON, stays text."""
        spelt: dict[str, str] = {}  # by the mark that stands for it while the template runs
        text = checked(render(self._marked(given, spelt)))
        if not spelt:
            return self.encode(text, add_special_tokens=False)
        ids, start, marks = [], 0, re.compile("|".join(spelt))
        for token, begin, end in [*self._specials_in(text), (None, len(text), len(text))]:
            between = marks.sub(lambda mark: spelt[mark[0]], text[start:begin])
            ids += self._encode(between, as_text=True).ids
            ids += [] if token is None else [token]
            start = end
        return ids

    def bytes_of(self, token: int) -> bytes:
        """As it reads after other text. It may be only a part of a character."""
        once, twice = (self._tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        name = self._tokenizer.id_to_token(token) or ""
        if byte := fallback_byte(self._tokenizer, token):
            return byte
        if "\ufffd" in once and all(character in _BYTE_LEVEL for character in name):
            return bytes(_BYTE_LEVEL[character] for character in name)
        return twice[len(once) :].encode()

    def stream(self, prompt: Sequence[int] = (), shown: Collection[int] = ()) -> Detokenizer:
        """For the tokens that follow `prompt`. Of the special tokens, only those in `shown` are spelt."""
        return Detokenizer(self._tokenizer, self.special.keys() - set(shown), prompt)

    def added_tokens(self) -> dict[str, int]:
        """The tokens that were added to the vocabulary, special or not, by their spelling."""
        return self._added

    def as_json(self) -> str:
        """In the format of tokenizer.json."""
        return self._tokenizer.to_str()

    def special_text(self, token: int) -> str:
        """The spelling of a special token, which generated text leaves out. Empty for any other token."""
        return self.special.get(token, "")

    def _encode(self, text: str, add_special_tokens: bool = False, as_text: bool = False) -> Any:
        with self._lock:  # a server's threads share the switch; a second tokenizer would take tens of MiB
            self._tokenizer.encode_special_tokens = as_text
            return self._tokenizer.encode(checked(text), add_special_tokens=add_special_tokens)

    @functools.cached_property
    def special(self) -> dict[int, str]:
        """The spellings of the special tokens, by id."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        return {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}

    def _specials_in(self, text: str) -> list[tuple[int, int, int]]:
        """Each with where it begins and ends."""
        found = self._encode(text)
        return [(i, *span) for i, span in zip(found.ids, found.offsets, strict=True) if i in self.special]

    def _marked(self, item: Any, spelt: dict[str, str]) -> Any:
        if isinstance(item, Mapping):
            return {self._marked(key, spelt): self._marked(part, spelt) for key, part in item.items()}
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


def checked(text: str) -> str:
    """Refuses lone surrogates, which Python makes of a command line in another encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BundleError(
            f"the prompt is not valid UTF-8 at character {error.start}; convert it first"
        ) from error
    return text
