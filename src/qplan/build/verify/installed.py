"""What a requirements file would install, found among this environment's own packages."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ONNX_RUNTIME = "onnxruntime"


@dataclass(frozen=True)
class Package:
    name: str
    modules: dict[str, str]  # each top-level module, with the folder that it is imported from
    needs: tuple[Requirement, ...]


def packages_for(requirements: Iterable[str]) -> list[Package]:
    """Those that the requirements name, and all that they depend on, as far as they are installed."""
    found: dict[str, Package] = {}
    waiting, seen = [Requirement(line) for line in requirements], set()
    while waiting:
        requirement = waiting.pop()
        try:
            package = _package(canonicalize_name(requirement.name))
        except importlib.metadata.PackageNotFoundError:
            continue
        found[package.name] = package
        for extra in ("", *requirement.extras):
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                waiting += [n for n in package.needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return list(found.values())


@functools.cache
def _package(name: str) -> Package:
    distribution = _distribution(name)
    home = Path(str(distribution.locate_file("")))
    listed = [line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
    tops = {path.partition("/")[0].partition(".")[0] for path in listed if path.endswith((".py", ".so"))}
    modules = {top: str(home) for top in tops if top.isidentifier()}
    # An editable install lists none of its modules' files, and a system's package may list no file at all.
    named = (distribution.read_text("top_level.txt") or "").split() or [name.replace("-", "_")] * (
        not modules
    )
    for module in filter(str.isidentifier, set(named) - modules.keys()):
        if (spec := importlib.util.find_spec(module)) and spec.origin:
            modules[module] = str(Path(spec.origin).parents[bool(spec.submodule_search_locations)])
    metadata = distribution.metadata
    return Package(metadata["Name"], modules, tuple(map(Requirement, metadata.get_all("Requires-Dist", ()))))


def _distribution(name: str) -> importlib.metadata.Distribution:
    """An installed package. Builds of ONNX Runtime overwrite one another, so any stands in for another."""
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        spec = importlib.util.find_spec(_ONNX_RUNTIME) if name.startswith(_ONNX_RUNTIME) else None
        if spec and spec.origin:
            for record in sorted(Path(spec.origin).parents[1].glob(f"{_ONNX_RUNTIME}*.dist-info")):
                build = importlib.metadata.Distribution.at(record)
                if f"\n{_ONNX_RUNTIME}/__init__.py," in f"\n{build.read_text('RECORD')}":
                    return build
        raise
