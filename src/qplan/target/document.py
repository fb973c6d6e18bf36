"""A YAML file as plain lists, mappings and strings, with the line of every key.

Scalars stay text, so YAML's guesses (`no`, `1e9`, `010`) never change a value: the schema reads them.
"""

import codecs
import hashlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from qplan.errors import QplanError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_CHARACTERS = 1024  # of one key or value
MAX_VALUES = 50_000  # with every alias expanded

_CURES = {  # by what the parser's complaint mentions
    r"'\t'": "indent with spaces, not tabs",
    "'`'": "remove the Markdown fence",
    "flow": "check commas and brackets, and quote any value that holds them",
}

Key = tuple[str | int, ...]


@dataclass(frozen=True)
class SourceMap:
    """Where each key of a file stands."""

    name: str
    lines: Mapping[Key, int] = field(default_factory=dict)
    sha256: str | None = None  # of its text, in UTF-8

    def place(self, *key: str | int) -> str:
        """`edge.yaml:14: devices.npu`. A key that the file lacks takes its parent's line."""
        line = next((self.lines[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.lines), None)
        where = self.name if line is None else f"{self.name}:{line}"
        return f"{where}: {_dotted(key)}" if key else where

    def error(self, key: Key, problem: str) -> QplanError:
        return QplanError(f"{self.place(*key)}: {problem}")

    @property
    def places(self) -> dict[str, str]:
        return {_dotted(key): f"{self.name}:{line}" for key, line in self.lines.items() if key}


def read_document(path: Path, *, named: Collection[Key]) -> tuple[object, SourceMap]:
    """Keys come back in lower snake case, except directly under `named`, where they are the user's names."""
    # Text pasted from a web page has no-break spaces, which YAML takes for letters.
    root = _compose((text := read_text(path)).replace("\N{NO-BREAK SPACE}", " "), path)
    if root is None:
        raise QplanError(f"{path}: the file is empty; `qplan probe` writes a target to start from")
    expansion = _Expansion(str(path), named)
    expansion.lines[()] = root.start_mark.line + 1
    data = expansion.value(root, (), 0)
    return data, replace(expansion.source, sha256=hashlib.sha256(text.encode()).hexdigest())


def _dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise QplanError(f"{path}: no such target file; `qplan probe -o {path}` writes one") from None
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; --target takes a readable YAML file") from None
    if len(raw) > MAX_BYTES:
        raise QplanError(
            f"{path}: larger than the {MAX_BYTES // 1024} KiB of a target; is it the right file?"
        )
    try:
        return raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise QplanError(f"{path}:{line}: not UTF-8 text; save the target as UTF-8") from None


def _compose(text: str, path: Path) -> Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # reusing an anchor is legal
            return yaml.compose(text)
    except MaxDepthExceededError as error:
        line = error.problem_mark.line + 1
        raise QplanError(f"{path}:{line}: nested more than {MAX_DEPTH} deep; check the brackets") from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cure = next((cure for sign, cure in _CURES.items() if sign in cause), "check indentation and colons")
        raise QplanError(f"{path}:{line}: not valid YAML: {cause}; {cure}") from None
    except (
        YAMLError,
        ValueError,
        OverflowError,
        AssertionError,
    ) as error:  # the last three: bad escapes, %YAML
        cause = str(error).partition("\n")[0]
        raise QplanError(f"{path}: not valid YAML: {cause}; save the target as plain UTF-8 text") from None


class _Expansion:
    """Turns nodes into values, following aliases and merge keys within the stated limits."""

    def __init__(self, name: str, named: Collection[Key]) -> None:
        self.lines: dict[Key, int] = {}
        self.source = SourceMap(name, self.lines)
        self._named = named
        self._values = 0

    def value(self, node: Node, key: Key, depth: int) -> object:
        self._count(key, depth)
        if isinstance(node, ScalarNode):
            return None if node.tag == "tag:yaml.org,2002:null" else self._text(node, key)
        if isinstance(node, SequenceNode):
            self.lines |= {(*key, i): item.start_mark.line + 1 for i, item in enumerate(node.value)}
            return [self.value(item, (*key, i), depth + 1) for i, item in enumerate(node.value)]
        entries = self._entries(node, key, depth)
        self.lines |= {(*key, name): line for name, (line, _) in entries.items()}
        return {name: self.value(item, (*key, name), depth + 1) for name, (_, item) in entries.items()}

    def _entries(self, node: Node, key: Key, depth: int) -> dict[str, tuple[int, Node]]:
        if not isinstance(node, MappingNode):
            raise self.source.error(key, "`<<` merges only mappings; give it the alias of one")
        own: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        for label, item in node.value:
            self._count(key, depth)
            if not isinstance(label, ScalarNode):
                raise self.source.error(key, "a key is a list or mapping; check the brackets")
            if label.tag == "tag:yaml.org,2002:merge":
                for base in item.value if isinstance(item, SequenceNode) else [item]:
                    self._count(key, depth)
                    merged = self._entries(base, key, depth + 1) | merged
                continue
            name = self._text(label, key)
            if key not in self._named:
                name = name.lower().replace("-", "_").replace(" ", "_")
            line = self.lines[(*key, name)] = label.start_mark.line + 1
            if name in own:
                raise self.source.error((*key, name), f"already given on line {own[name][0]}; keep one")
            own[name] = line, item
        return merged | own

    def _text(self, node: ScalarNode, key: Key) -> str:
        if len(node.value) > MAX_CHARACTERS:
            raise self.source.error(key, f"has a text of over {MAX_CHARACTERS} characters; check its quotes")
        return node.value.strip()

    def _count(self, key: Key, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self.source.error(key[:2], f"aliases nest more than {MAX_DEPTH} deep; remove the cycle")
        if self._values > MAX_VALUES:
            raise self.source.error(key[:2], f"expands to more than {MAX_VALUES} values; use fewer aliases")
