"""Who may call: whoever has a key, or else only this machine's own programs."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ..errors import BundleError
from .requests import Refusal


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_keys(path: Path) -> list[str]:
    """One a line, without blank lines and comments."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError:
        raise BundleError(f"{path}: it is not UTF-8; save it so, with one API key a line") from None
    keys = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if key := re.split(r"(?:^|\s)#", line)[0].strip():
            if not re.fullmatch(r"[!-~]+", key):
                raise BundleError(f"{path}:{number}: a key is one word of ASCII; put any remark after a #")
            keys.append(key)
    if not keys:
        raise BundleError(f"{path}: it holds no API key; write one a line")
    return keys


def client_of(headers: Headers, keys: Sequence[str]) -> int:
    """The number of the caller's key, from 1; or 0, if there are none. Raises unless it may call."""
    if keys:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is wrong or missing; send the header Authorization: Bearer KEY"
            raise Refusal(401, message, "invalid_api_key")
        return 1 + matches.index(True)
    # A web page can make a browser call loopback, directly or through a name that it points there.
    for url in (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")):
        try:
            host = urlsplit(url).hostname
        except ValueError:
            host = None
        if not is_loopback(host):
            raise Refusal(403, "with no API key, Host and Origin must be loopback; serve with --api-key")
    return 0
