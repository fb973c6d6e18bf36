"""Builds a module from `FILE.py:CALLABLE`. Naming the file is the user's consent to run it."""

import contextlib
import importlib.util
import inspect
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from qplan.data.request import expanded
from qplan.errors import QplanError, first_line

# By script: the modules that importing it here ran, itself and its neighbours, with what their files held.
_imported: dict[Path, dict[ModuleType, bytes | None]] = {}


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators of torch, numpy and Python, and gives the caller its states back."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed % 2**64)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def is_reference(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def build(reference: str) -> torch.nn.Module:
    file, _, name = reference.rpartition(":")
    script = import_script(reference)
    if not callable(getattr(script, name, None)):
        own = [
            key for key, item in vars(script).items() if getattr(item, "__module__", None) == script.__name__
        ]
        raise QplanError(f"{file}: it defines no callable `{name}`; it has: {', '.join(own) or 'none'}")
    try:
        module = getattr(script, name)()
    except Exception as error:
        raise QplanError(
            f"{reference}: calling it with no arguments failed: {first_line(error)};"
            " name a function that builds the model with its settings"
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise QplanError(
            f"{reference}: it returned a {type(module).__name__}; it must return a torch.nn.Module"
        )
    return module


def own_classes(reference: str) -> dict[str, type]:
    """The modules that the file knows and any class that it defines, by each name that a pickle may use."""
    script = import_script(reference)
    classes: dict[str, type] = {}
    parts = Path(str(script.__file__)).with_suffix("").parts
    # It was saved from a running script, or from the file as a member of some package.
    homes = ["__main__", *(".".join(parts[-depth:]) for depth in range(1, len(parts)))]
    for _, item in inspect.getmembers(script, inspect.isclass):
        if item.__module__ == script.__name__:
            classes |= {f"{home}.{item.__name__}": item for home in homes}
        elif issubclass(item, torch.nn.Module):
            classes |= {f"{home}.{item.__name__}": item for home in ("__main__", item.__module__)}
    return classes


def import_script(reference: str) -> ModuleType:
    if not is_reference(reference):
        raise QplanError(f"{reference}: expected FILE.py:CALLABLE, as in net.py:Net")
    path = expanded(reference.rpartition(":")[0]).resolve()
    if not path.is_file():
        raise QplanError(f"{reference}: there is no file {path}; check the path")
    _forget_if_edited(path)
    loaded = sys.modules.get(path.stem)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    script, earlier = importlib.util.module_from_spec(spec), set(sys.modules)
    sys.modules.setdefault(path.stem, script)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for its own neighbours; last, so that it shadows no library
    try:
        # Not from __pycache__, which misses an edit that keeps the size, within the second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(script))
    except (Exception, SystemExit) as error:
        if sys.modules[path.stem] is script:
            del sys.modules[path.stem]
        raise QplanError(
            f"{reference}: importing it failed: {type(error).__name__}: {first_line(error)};"
            " it must import cleanly, with any training code under `if __name__ == '__main__'`"
        ) from error
    new = [sys.modules[name] for name in sys.modules.keys() - earlier if _is_in(path.parent, name)]
    _imported.setdefault(path, {}).update({module: _text(module) for module in new})
    return script


def _forget_if_edited(script: Path) -> None:
    """Has an edited script imported afresh, as a notebook needs. The caller's own imports stay."""
    if any(_text(module) != text for module, text in _imported.get(script, {}).items()):
        for module in _imported.pop(script):
            if sys.modules.get(module.__name__) is module:
                del sys.modules[module.__name__]


def _is_in(folder: Path, name: str) -> bool:
    """Whether the module was found through this folder, and not through an environment below it."""
    file, home = getattr(sys.modules[name], "__dict__", {}).get("__file__"), folder / name.partition(".")[0]
    return isinstance(file, str) and (file == f"{home}.py" or Path(file).is_relative_to(home))


def _text(module: ModuleType) -> bytes | None:
    try:
        return Path(str(module.__file__)).read_bytes()
    except OSError:
        return None
