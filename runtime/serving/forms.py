"""Reads a body of `multipart/form-data`, in memory."""

import logging
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import FormParser, parse_options_header

from .requests import Refusal

_FORM = "multipart/form-data"
_MOST_PARTS = 64

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # the client is told what is wrong


def read_form(content_type: str | None, body: bytes | bytearray) -> dict[str, Any]:
    """By name, each field's text, and each file as a stream."""
    parts: list[tuple[bytes, Any]] = []
    ends: list[bool] = []

    def add(name: bytes | None, content: Any) -> None:
        parts.append((name or b"", content))
        if len(parts) > _MOST_PARTS:
            raise FormParserError(f"it has over {_MOST_PARTS} parts")

    def add_file(file: Any) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object)

    try:
        kind, options = parse_options_header(content_type)
        if kind != _FORM.encode() or not options.get(b"boundary"):
            raise Refusal(415, f"the body is no form; send {_FORM}, as `curl -F file=@speech.wav` does")
        parser = FormParser(
            _FORM,
            lambda field: add(field.field_name, (field.value or b"").decode(errors="replace")),
            add_file,
            lambda: ends.append(True),
            options[b"boundary"],
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(bytes(body))
        if not ends:
            raise FormParserError("it ends before its last boundary")
    except ValueError as error:  # the library's own errors are among these
        raise Refusal(
            400, f"the form cannot be read: {error!s:.200}; send it again", "invalid_form"
        ) from None
    return {name.decode(errors="replace")[:100]: content for name, content in parts}
