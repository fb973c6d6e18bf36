"""Catches the uses of a dynamic size that no operator sees: its text, its hash and its class.

A SymInt answers these for itself, as `s0` or `SymInt`, so a model that branched on the answer would take
another path in the trace than it does in PyTorch.
"""

import ast
import contextlib
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from qplan.passes.dynamic.numbers import PLAIN, Namespace, replaced

# Gives the plain number for a size. It is told the frame that asks, and the method that was called.
Resolver = Callable[[Any, FrameType, str], Any]
_REPORTS = re.compile(r"print|log|debug|info|warn|error|check|assert", re.IGNORECASE)
_ASKS_CLASS = re.compile(r"\bcase\b.*\b(int|float|bool)\(|\.__class__(\.__name__)? *(is|in|not|==|!=)")


@contextlib.contextmanager
def as_plain_numbers(namespaces: Sequence[Namespace], resolve: Resolver) -> Iterator[None]:
    """To the code in these namespaces, a size has the text, the hash and the class of a plain number."""
    own = set(map(id, namespaces))

    def answering(name: str, original: Any) -> Any:
        def method(size: Any, *args: Any) -> Any:
            frame = sys._getframe(1)
            if id(frame.f_globals) not in own:
                return original(size, *args)
            shown = name != "__hash__" and _only_reports(frame.f_code.co_filename, frame.f_lineno)
            return getattr(size.node.hint if shown else resolve(size, frame, name), name)(*args)

        return method

    def attribute(size: Any, name: str) -> Any:
        if name == "__class__" and id(sys._getframe(1).f_globals) in own:
            return type(PLAIN[type(size)])
        return object.__getattribute__(size, name)

    # That slows every use of a size, so it is only for a model whose source asks.
    asks = any(_ASKS_CLASS.search(_source(str(each.get("__file__")))) for each in namespaces)
    with contextlib.ExitStack() as stack:
        for kind in PLAIN:
            for name in ("__repr__", "__str__", "__format__", "__hash__"):
                stack.enter_context(replaced(kind, name, answering(name, getattr(kind, name))))
            if asks:
                stack.enter_context(replaced(kind, "__getattribute__", attribute))
        yield


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def _only_reports(file: str, line: int) -> bool:
    """Whether that line prints, logs or words a check's message, so that its text decides nothing."""
    return any(line in lines for lines in _reporting_lines(_source(file)))


@functools.lru_cache(8)
def _reporting_lines(source: str) -> list[range]:
    return [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and _REPORTS.search(ast.unparse(node.value.func).rpartition(".")[2])
    ]
