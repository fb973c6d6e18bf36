"""Turns torch.export's pages of diagnostics into one line that names the model's line, module and cause."""

import contextlib
import functools
import linecache
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch

from qplan.errors import QplanError, first_line
from qplan.passes.quiet import quiet

NO_CACHE = (
    "qplan keeps the state of causal attention, causal convolutions, and transformers' gated delta nets and"
    " Mamba layers, and no other, so it refuses to generate with this model; a module of your own can still"
    " be compiled as a plain forward pass, with --input and no --task"
)
_UNTRACED = "qplan can generate only with a model that torch.export traces with no cache, at any length"
_LONGEST_LINE = 100
SizeUse = Literal["number", "text", "key"]


class UncachedError(Exception):
    """Raised inside a decoder's `forward`, with what the running module does."""

    def __init__(self, feature: str, cure: str = NO_CACHE) -> None:
        super().__init__(f"{feature}; {cure}")


class FixedSizeError(Exception):
    """The model makes a plain number of a dynamic size, as a Python loop over it does."""

    def __init__(self, place: str, module: str, axes: Sequence[str], use: SizeUse) -> None:
        super().__init__(place)
        self.place, self.module, self.axes, self.use = place, module, axes, use


class TraceWatch:
    """Follows which of the model's modules is running."""

    def __init__(self) -> None:
        self.running: list[str] = []

    @property
    def module(self) -> str:
        return self.running[-1] if self.running else "the top module"

    def enter(self, path: str, *_: object) -> None:
        self.running.append(path)

    def leave(self, *_: object) -> None:
        self.running.pop()

    def place(self, where: FrameType | BaseException) -> str:
        """The running module, and the model's innermost line in a stack or a traceback."""
        if (found := _models_line(where)) is None:
            return self.module
        file, number = found[0].f_code.co_filename, found[1]
        text = " ".join(linecache.getline(file, number).split())[:_LONGEST_LINE]
        return f"{self.module} at {Path(file).name}:{number}" + (f" (`{text}`)" if text else "")


def is_models(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the model's code, and not of what traces it."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package not in ("torch", "qplan", "sympy", "contextlib", "functools")


def models_frame(stack: FrameType) -> FrameType | None:
    """The innermost frame of the model's own code."""
    return (_models_line(stack) or [None])[0]


def _models_line(where: FrameType | BaseException) -> tuple[FrameType, int] | None:
    lines: Iterable[tuple[FrameType, int]] = (
        reversed(list(traceback.walk_tb(where.__traceback__)))
        if isinstance(where, BaseException)
        else traceback.walk_stack(where)
    )
    for frame, number in lines:
        if str(frame.f_globals.get("__name__")).startswith("qplan.passes.dynamic.export"):
            break  # what lies outside is the compiler, and its caller
        if is_models(frame.f_globals) and not frame.f_code.co_filename.startswith("<"):
            return frame, number
    return None


@contextlib.contextmanager
def explained(place: str, module: Any, scope_of: Callable[[str], str], decoder: bool) -> Iterator[TraceWatch]:
    """`module` is the one being traced, and `scope_of` shortens the path of one inside it."""
    watch = TraceWatch()
    with contextlib.ExitStack() as hooks:
        for path, part in module.named_modules() if isinstance(module, torch.nn.Module) else ():
            enter = functools.partial(watch.enter, scope_of(path) or "the top module")
            hooks.enter_context(part.register_forward_pre_hook(enter))
            hooks.enter_context(part.register_forward_hook(watch.leave))
        try:
            with quiet():
                yield watch
        except QplanError:
            raise
        except Exception as error:
            raise QplanError(f"{place}: {cause_of(error, watch, decoder)}") from error


def cause_of(error: Exception, watch: TraceWatch, decoder: bool) -> str:
    """With its cure. `watch` is as the error left it."""
    if isinstance(error, UncachedError):
        return f"{watch.module} {error}"
    found = _models_line(error)
    line = f" at {Path(found[0].f_code.co_filename).name}:{found[1]}" if found else ""
    line += f" (calling {name})" if (name := _operator(error)) else ""
    if depends_on_values(error):
        cure = NO_CACHE if decoder else "write the choice with torch.where, or make it in your own code"
        return f"tracing failed{line}: {watch.module} branches or loops on a tensor's values; {cure}"
    cure = _UNTRACED if decoder else "check the inputs' shapes and types"
    return f"tracing failed{line}, in {watch.module}: {first_line(error)}; {cure}"


def _operator(error: Exception) -> str | None:
    """The outermost of PyTorch's operators that was running, by the modes that it passed through."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__", "call_function"):
            called = frame.f_locals.get("func", frame.f_locals.get("target"))
            if isinstance(called, torch._ops.OpOverload):
                return str(called)
            if (name := getattr(called, "__name__", ""))[:1].isalpha():  # not the `__bool__` of an `if`
                return name
    found = re.search(r"target=torch\.ops\.([\w.]+)", str(error))
    return found[1] if found else None


def depends_on_values(error: Exception) -> bool:
    return "data-dependent" in str(error)
