"""Writes a calibration into a target file, and leaves the user's own lines as they are."""

import io
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from qplan.errors import QplanError
from qplan.target.document import read_document, read_text
from qplan.target.schema import CALIBRATION_VERSION, NAMED, validate

Entry = Mapping[str, Any]
_KEY = "calibration"
_OURS = "# written by `qplan calibrate`"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]{1,2})?")
# From the key to its last indented line. Comments that follow that are the next key's.
_BLOCK = re.compile(rf"^{_KEY}\s*:.*(\n([ \t]*\n|#.*\n)*[ \t]+\S.*)*\n?", re.IGNORECASE | re.MULTILINE)
_LIST = re.compile(r"\s+(entries|links)\s*:", re.IGNORECASE)
_QUOTED_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|(?<!\S)(#.*)""")


def check_destination(output: Path) -> None:
    """Before any slow work."""
    path = output.resolve()
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise QplanError(f"{output}: no file can be written there; name another with -o")


def write_calibration(
    file: Path, output: Path, entries: Sequence[Entry], links: Sequence[Entry] = ()
) -> None:
    """Keeps the earlier entries for other devices, engines and precisions, and the other links."""
    before = _data(file)
    old = before.pop(_KEY, None) or {}
    merged = {
        (e["device"], *((e.get(key) or "fp32").lower() for key in ("backend", "weights", "activations"))): e
        for e in (*map(_with_numbers, old.get("entries") or ()), *entries)
    }
    joined = {frozenset(link["hosts"]): link for link in (*(old.get("links") or ()), *links)}
    lists = {"entries": [*merged.values()], "links": [*joined.values()]}
    block = {"version": CALIBRATION_VERSION, **{name: items for name, items in lists.items() if items}}
    original, path = read_text(file), output.resolve()  # a link stays a link
    text = original.replace("\r\n", "\n")
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        for edit in (_in_json, _spliced, _reflowed):
            try:
                draft.write_text(edit(text, block), "utf-8", newline="\r\n" if text != original else "\n")
                after, source = read_document(draft, named=NAMED)
                validate(after, source)
            except (QplanError, ValueError):
                continue
            if {key: part for key, part in _data(draft).items() if key != _KEY} == before:
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)
                return
    except OSError as error:
        raise QplanError(f"{output}: {error.strerror}; name another file with -o") from error
    finally:
        draft.unlink(missing_ok=True)
    raise QplanError(f"{file}: a calibration cannot be added without changing it; remove its `{_KEY}`")


def _data(file: Path) -> dict[str, Any]:
    data, _ = read_document(file, named=NAMED)
    assert isinstance(data, dict)
    return data


def _with_numbers(entry: Entry, top: bool = True) -> Entry:
    """The reader keeps every value as text. Written back so, numbers would fail the target's JSON Schema."""

    def typed(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _with_numbers(value, top=False)
        is_name = top and key != "cpus"
        return json.loads(value) if not is_name and _NUMBER.fullmatch(str(value)) else value

    return {key: typed(key, value) for key, value in entry.items()}


def _in_json(text: str, block: Entry) -> str:
    return json.dumps({**json.loads(text), _KEY: block}, indent=2, ensure_ascii=False) + "\n"


def _spliced(text: str, block: Entry) -> str:
    """In place of the earlier block, or else at the end."""
    old = _BLOCK.search(text)
    comments, lines = _comments(old[0] if old else ""), []
    for name in ("entries", "links"):
        lines += [f"  {name}:"] * (name in block)
        for number, entry in enumerate(block.get(name, ())):
            lines += [f"    {comment}" for comment in comments.pop((name, number), ())]
            for index, (key, value) in enumerate(entry.items()):
                shown = json.dumps(value, ensure_ascii=False)
                if isinstance(value, Mapping):  # quantities need no quotes
                    shown = shown.replace('"', "")
                lines.append(f"    {' ' if index else '-'} {key}: {shown}")
    loose = [f"  {comment}" for each in comments.values() for comment in each]
    new = "\n".join([f"{_KEY}:  {_OURS}", *loose, f"  version: {block['version']}", *lines, ""])
    return text[: old.start()] + new + text[old.end() :] if old else text.rstrip("\n") + "\n\n" + new


def _comments(block: str) -> dict[tuple[str, int], list[str]]:
    """The user's, by the list and the item that they stand in or just above. Items keep their order."""
    found: dict[tuple[str, int], list[str]] = defaultdict(list)
    item, indent = ("", -1), None
    waiting: list[str] = []
    for line in block.split("\n"):
        if named := _LIST.match(line):
            item, indent = (named[1].lower(), -1), None
        elif (dash := re.match(r" *-(?!\S)", line)) and indent in (None, dash[0]):
            item, indent = (item[0], item[1] + 1), dash[0]
        waiting += [each for each in _QUOTED_OR_COMMENT.findall(line) if each not in ("", _OURS)]
        if line.strip()[:1] not in ("", "#"):
            found[item] += waiting
            waiting = []
    found[item] += waiting
    return found


def _reflowed(text: str, block: Entry) -> str:
    """For a file in braces, or with an end marker. The comments stay, and the layout may not."""
    yaml, stream = YAML(), io.StringIO()
    data = yaml.load(text)
    data[_KEY] = block
    yaml.dump(data, stream)
    return stream.getvalue()
