"""Runs operators in forks of this process, so that a crash costs little, and keeps the results on disk."""

import functools
import gc
import hashlib
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import signal
import warnings
from dataclasses import dataclass
from pathlib import Path

from harness import DEVICES, ROOT
from torch.onnx._internal.exporter._registration import ONNXRegistry

from operators.database import calls_of, is_ordinary
from operators.pipeline import OUTCOMES, Batch

_SECONDS = 900  # for one model on one back end
_IN_ONE_MODEL = 24  # samples; tracing and TVM have a fixed cost for each model
_TOGETHER = 8  # operators
_PACKAGES = ("torch", "onnxruntime", "openvino", "apache-tvm")
_SOURCES = ("passes", "backends", "runtime/engines", "tests/operators")
_DIED = "the process died, here or on an earlier back end"


@dataclass(frozen=True)
class Sweep:
    folder: Path
    backends: tuple[str, ...] = tuple(DEVICES)
    samples: int = 0  # the most of each operator's; 0 for all
    again: str = "changed"  # also what has `changed` code, `all`, or only what `failed`

    def run(self, pairs, jobs=1, refused=()):
        """`refused` names the operators that are expected to be, which get a model of their own."""
        self.folder.mkdir(parents=True, exist_ok=True)
        pairs = [pair for pair in pairs if any(self._is_due(*pair, backend) for backend in self.backends)]
        alone = [pair for pair in pairs if pair[0] in refused or not is_ordinary(pair[0])]
        rest = [pair for pair in pairs if pair not in alone]
        groups = [rest[start : start + _TOGETHER] for start in range(0, len(rest), _TOGETHER)]
        self._in_forks([*groups, *([pair] for pair in alone)], jobs)
        self._in_forks([[pair] for pair in rest if self._died(*pair)], jobs)

    def read(self, name, dtype, backend):
        path = self._path(name, dtype, backend)
        return json.loads(path.read_text()) if path.exists() else None

    def _path(self, name, dtype, backend):
        return self.folder / f"{name}.{dtype}.{backend}.json"

    def _is_due(self, name, dtype, backend):
        record = self.read(name, dtype, backend)
        if self.again == "all" or record is None or record["outcome"] in ("failed", "wrong"):
            return True
        return self.again == "changed" and (record["code"], record["most"]) != (_code(), self.samples)

    def _died(self, name, dtype):
        records = (self.read(name, dtype, backend) for backend in self.backends)
        return any(each["why"] == _DIED for record in records for each in record["samples"])

    def _in_forks(self, groups, jobs):
        gc.freeze()  # or a collection would copy every page into each fork
        context = multiprocessing.get_context("fork")
        taken, workers = context.Value("i", 0), []
        while workers or taken.value < len(groups):
            while len(workers) < jobs and taken.value < len(groups):
                workers.append(context.Process(target=self._work, args=(groups, taken)))
                workers[-1].start()
            workers[0].join(1)
            workers = [worker for worker in workers if worker.is_alive()]

    def _work(self, groups, taken):
        warnings.simplefilter("ignore")
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        # torch.onnx would build the same table of its operators for each export.
        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(groups):
                return
            self._try(groups[index])

    def _try(self, pairs):
        due = [backend for backend in self.backends if any(self._is_due(*pair, backend) for pair in pairs)]
        for pair, backend in itertools.product(pairs, due):
            self._keep(*pair, backend, [{"sample": "", "outcome": "failed", "why": _DIED, "declined": []}])
        signal.alarm(_SECONDS)
        calls = [call for pair in pairs for call in calls_of(*pair, self.samples)]
        batches = [Batch(calls[i : i + _IN_ONE_MODEL]) for i in range(0, len(calls), _IN_ONE_MODEL)]
        for backend in due:
            verdicts = []
            for batch in batches:
                signal.alarm(_SECONDS)
                verdicts += batch.verdicts(backend)
            for pair in pairs:
                own = [
                    each
                    for call, each in zip(calls, verdicts, strict=True)
                    if (call.name, call.dtype) == pair
                ]
                self._keep(*pair, backend, own)

    def _keep(self, name, dtype, backend, verdicts):
        worst = max((each["outcome"] for each in verdicts), key=OUTCOMES.index, default="no samples")
        record = {"name": name, "dtype": dtype, "backend": backend, "outcome": worst, "samples": verdicts}
        partial = self.folder / f".{os.getpid()}"
        partial.write_text(json.dumps(record | {"code": _code(), "most": self.samples}))
        partial.replace(self._path(name, dtype, backend))


@functools.cache
def _code():
    """Changes with whatever decides a result."""
    digest = hashlib.sha256(str([*map(importlib.metadata.version, _PACKAGES)]).encode())
    for path in sorted(path for source in _SOURCES for path in (ROOT / source).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def complaints(record):
    """A line for each of its samples that is neither right nor refused by name."""
    pair = f"{record['name']} {record['dtype']} {record['backend']}"
    return [
        f"{each['outcome']}: {pair} {each['sample']}: {each['why']}"
        for each in record["samples"]
        if each["outcome"] in ("failed", "wrong")
    ]
