"""Keeps verdicts in a file that only grows, so that a sweep can be stopped, read and resumed at any time."""

import functools
import hashlib
import importlib.metadata
import json
from dataclasses import dataclass

from harness import ROOT

from operators.batch import OUTCOMES
from operators.database import calls_of

FAULTS = ("failed", "wrong")
_PACKAGES = ("torch", "onnxruntime", "openvino", "apache-tvm")
_SOURCES = ("passes", "backends", "runtime/engines", "tests/operators")


@dataclass(frozen=True)
class Record:
    """One operator at one type on one back end."""

    name: str
    dtype: str
    backend: str
    total: int  # the samples that it has
    verdicts: dict  # by sample, for those that ran: `outcome`, `why`, and the `source` that gave them

    @property
    def standing(self):
        """Its worst outcome. A sample that asks for dropout is not held against one that is right without."""
        worst = max((each["outcome"] for each in self.verdicts.values()), key=OUTCOMES.index)
        outcomes = {each["outcome"] for each in self.verdicts.values() if "random numbers" not in each["why"]}
        if worst != "refused" or "right" not in outcomes:
            return worst
        return "partly refused" if "refused" in outcomes else "right"

    @property
    def complaints(self):
        """A line for each sample that is neither right nor refused by name."""
        return [
            f"{each['outcome']}: {self.name} {self.dtype} {self.backend} {call}: {each['why']}"
            for call, each in self.verdicts.items()
            if each["outcome"] in FAULTS
        ]


class Results:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "verdicts.jsonl"
        self._path.touch()

    def add(self, verdicts):
        """In one write, so that those of several processes do not mix."""
        lines = (
            json.dumps({"of": _key(call, backend), **vars(verdict), "source": source()}) + "\n"
            for (call, backend), verdict in verdicts.items()
        )
        with self._path.open("ab", buffering=0) as file:
            file.write("".join(lines).encode())

    def records(self, pairs, backends):
        """With each sample's latest verdict."""
        *lines, _unfinished = self._path.read_text().split("\n")
        latest = {each["of"]: each for each in map(json.loads, lines)}

        def record(name, dtype, backend):
            found = {call: latest.get(_key(call, backend)) for call in calls_of(name, dtype)}
            return Record(name, dtype, backend, len(found), {call: x for call, x in found.items() if x})

        return [record(*pair, backend) for pair in pairs for backend in backends]


def _key(call, backend):
    return f"{call.name} {call.dtype} {call.number} {backend}"


@functools.cache
def source():
    """A digest of all that decides a verdict."""
    digest = hashlib.sha256(str([*map(importlib.metadata.version, _PACKAGES)]).encode())
    for path in sorted(path for folder in _SOURCES for path in (ROOT / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
