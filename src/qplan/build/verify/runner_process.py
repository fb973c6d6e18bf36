"""The program of the process that runs a bundle for the compiler. `runner.py` starts it, and calls it.

It starts with only the standard library on its path, so it imports nothing of qplan. Each call and each
reply is a pickle of built-in types and numpy arrays.
"""

import ctypes
import dataclasses
import gc
import importlib
import importlib.machinery
import json
import os
import pickle
import runpy
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


class Installed:
    """An import finder for the packages that the compiler has allowed, and for no others."""

    def __init__(self) -> None:
        self.packages: dict[str, Mapping[str, str]] = {}  # each one's modules, with their folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        folders = {modules[name] for modules in self.packages.values() if name in modules}
        return importlib.machinery.PathFinder.find_spec(name, sorted(folders))

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Lists the allowed packages, as some engines find their libraries by `importlib.metadata`."""
        folders = {folder for modules in self.packages.values() for folder in modules.values()}
        within = type(context)(name=context.name, path=sorted(folders))
        found = importlib.machinery.PathFinder.find_distributions(within)
        return (each for each in found if each.name in self.packages)


class BundleProcess:
    """Each public method is a call that the compiler can make."""

    def __init__(self) -> None:
        self._installed = Installed()
        self._run_py: dict[str, Any] = {}
        self._bundle: Any = None
        self._images: Mapping[int, int] = {}  # by position in slot 0
        sys.meta_path.append(self._installed)

    def install(self, packages: dict[str, Mapping[str, str]]) -> None:
        """Allows these packages, and starts on numpy, the slowest import that every bundle has."""
        self._installed.packages = packages
        importlib.import_module("numpy")

    def start(self, run_py: str) -> None:
        self._run_py = runpy.run_path(run_py)

    def open(self, slots: int, phases: dict[str, list[str]], changes: str) -> None:
        """One plan, with every host's stages in this process. `changes`, in JSON, are to stages' fields."""
        bundle, changed = self._run_py["load"](slots), json.loads(changes)
        stages = [
            dataclasses.replace(stage, **changed.get(stage.name, {})) for stage in bundle.manifest.stages
        ]
        bundle.manifest = dataclasses.replace(bundle.manifest, stages=stages, phases=phases, deployment=None)
        self._bundle = bundle

    def unload(self) -> None:
        if self._bundle:
            self._bundle.close()
        gc.collect()

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: array.copy() for name, array in self._bundle.pipeline.forward(inputs).items()}

    def step(self, ids: list[int], chunks: Sequence[tuple[int, ...]], phase: str | None) -> Any:
        chunk = self._module("engines").Chunk
        places = [(slot, position + i) for slot, position, count, _ in chunks for i in range(count)]
        ids = [x if slot else self._images.get(at, x) for (slot, at), x in zip(places, ids, strict=True)]
        return self._bundle.pipeline.step(ids, [chunk(*each) for each in chunks], phase).copy()

    def show(self, ids: list[int], tiles: list[Any], features: list[Any]) -> None:
        self._images = tokens = self._module("inputs.pictures").image_tokens(
            self._bundle.manifest.vision, ids, tiles
        )
        for tile, rows in zip(dict.fromkeys(token.tile for token in tokens.values()), features, strict=True):
            tile.features = rows

    def encode(self, slot: int, source: Any) -> None:
        self._bundle.pipeline.encode(slot, source)

    def fork(self, source: int, target: int) -> None:
        self._bundle.pipeline.fork(source, target)

    def free(self, slot: int) -> None:
        self._bundle.pipeline.free(slot)

    def generate(self, prompt: list[int], count: int, sampling: Mapping[str, Any]) -> dict[str, Any]:
        options = {"ignore_eos": True, "keep_logits": True, "speculation": False}
        options["sampling"] = self._module("sampling_params").Sampling(**sampling)
        done = self._bundle.generate(prompt, max_new_tokens=count, **options)
        return {"ids": done.ids, "text": done.text, "logits": done.logits}

    def check(self) -> None:
        """The known answer, as `run.py check` judges it."""
        list(self._module("check").check_plan(self._bundle.task, self._bundle.pipeline))

    def confirm(self) -> None:
        bundle = self._run_py["load"]()
        if bundle.task.generates and bundle.tokenizer:
            bundle.tokenizer.encode("")

    def _module(self, name: str) -> Any:
        return importlib.import_module(f".{name}", self._run_py["runtime"].__name__)


def _reply(call: Callable[..., object], arguments: Sequence[object]) -> tuple[object, object]:
    """The result, or else the failure."""
    try:
        return call(*arguments), None
    except Exception as error:
        return None, _described(error)


def _described(error: BaseException) -> tuple[str, str, str | None]:
    """Its type, its text with its causes' on further lines, and the module that it lacked."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    lacking = next((each.name for each in chain if isinstance(each, ModuleNotFoundError)), None)
    kind = "MemoryError" if any(isinstance(each, MemoryError) for each in chain) else type(error).__name__
    return kind, "\n".join(" ".join(str(each).split()) for each in chain), lacking


def main() -> None:
    # A compiler that is killed cannot end this process, and a hung engine would never see its pipe close.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        return
    calls, replies, device = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb"), BundleProcess()
    os.dup2(2, 1)  # an engine may print
    while calls.peek(1):
        name, arguments = pickle.load(calls)
        pickle.dump(_reply(getattr(device, name), arguments), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
