"""Lets a model's code treat a dynamic size as the plain number that it is when PyTorch runs the model.

While tracing, a size is a SymInt: `isinstance(size, int)` and `type(size)` would take the wrong branch, and
`len(x)` and `int(size)` would freeze it. So those names are shadowed in the model's own Python modules.
"""

import contextlib
import math
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from qplan.passes.refusals import is_models

Namespace = dict[str, Any]
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _isinstance(item: object, kinds: Any) -> bool:
    return isinstance(item, kinds) or (type(item) in PLAIN and isinstance(PLAIN[type(item)], kinds))


def _len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else len(item)


class _Conversion(type):
    """Passes for its one base, `int` or `float`, but keeps a size symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            if cls.__base__ is float:
                return torch.sym_float(args[0])
            return args[0] if isinstance(args[0], torch.SymInt) else torch.sym_int(args[0])
        return cls.__bases__[0](*args, **kwargs)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, cls.__bases__)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __ne__(cls, other: object) -> bool:
        return not cls.__eq__(other)

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _Type(_Conversion):
    """Passes for `type`, but takes a size for a plain number. It answers with what its caller calls `int`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        kind = type(PLAIN.get(type(args[0]), args[0]))
        shadow = sys._getframe(1).f_globals.get(kind.__name__)
        return shadow if isinstance(shadow, _Conversion) and shadow == kind else kind

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


QUESTIONS = {"isinstance": _isinstance, "len": _len, "type": _Type("type", (type,), {})}
# Libraries do not take these as a `dtype`, so they go only where a trace has shown a need for them.
CONVERSIONS = {kind.__name__: _Conversion(kind.__name__, (kind,), {}) for kind in (int, float)}


def namespaces_of(module: torch.nn.Module) -> list[Namespace]:
    """The globals of the model's classes, and of the user's own code, which may hold its helpers."""
    kinds = {base for kind in set(map(type, module.modules())) for base in kind.__mro__}
    found = [getattr(vars(kind).get("forward"), "__globals__", {}) for kind in kinds]
    named = {kind.__module__ for kind in kinds}
    for name, loaded in list(sys.modules.items()):
        namespace = vars(loaded) if isinstance(loaded, type(sys)) else {}
        file = namespace.get("__file__")
        if isinstance(file, str) and (name in named or not file.startswith(_INSTALLED)):
            found.append(namespace)
    return [namespace for namespace in found if namespace and is_models(namespace)]


@contextlib.contextmanager
def shadowing(namespaces: Iterable[Namespace], names: Mapping[str, object]) -> Iterator[None]:
    added = []
    try:
        for namespace in namespaces:
            for name in names.keys() - namespace.keys():
                added.append((namespace, name))
                namespace[name] = names[name]
        yield
    finally:
        for namespace, name in added:
            namespace.pop(name, None)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Gives a class or a module another attribute for a while."""
    before = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def symbolic_roots() -> contextlib.AbstractContextManager[None]:
    """Keeps `math.sqrt(size)` symbolic, as torch.export does for `math.pow`."""
    plain = math.sqrt
    return replaced(math, "sqrt", lambda x: torch.sym_sqrt(x) if type(x) in PLAIN else plain(x))
