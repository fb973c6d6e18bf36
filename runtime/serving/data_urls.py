"""Reads an image that a request holds as a data URL. The server fetches nothing."""

import base64
import re

from .requests import Fields

_HEAD = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FORM = "a data URL, as in data:image/png;base64,..."


def read_image(part: Fields) -> bytes:
    """The file in a part of the type `image_url` or `input_image`. Its own bytes tell its format."""
    if part.get("file_id", str):
        part.refuse(
            "file_id", f"needs stored files, which this server keeps none of; send image_url, {_FORM}"
        )
    nested = isinstance(part.need("image_url", dict, str), dict)
    holder, key = (part.child("image_url"), "url") if nested else (part, "image_url")
    if not (head := _HEAD.match(url := holder.need(key, str))):
        holder.refuse(key, f"must be {_FORM}; this server fetches nothing, and opens no file")
    try:
        return base64.b64decode("".join(url[head.end() :].split()), validate=True)
    except ValueError:
        holder.refuse(key, "is not valid base64 after its comma; encode the image's file again")
