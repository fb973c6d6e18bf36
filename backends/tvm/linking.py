"""Links a stage's library.

It takes no C library: the few functions that it calls, such as memcpy and expf, are bound on loading to those
of the process. So it asks for no version of glibc.
"""

import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Any

from tvm import tirx

from qplan.backends.common import toolchain
from qplan.data.target import Device
from qplan.errors import QplanError

# A missing function is then an error of loading, and a full disk an error of writing. Neither is a crash.
_FLAGS = ("-shared", "--eh-frame-hdr", "-z", "now", "--no-mmap-output-file")
_EXECUTOR, _COLLECTIVES = ("pass.c", "pool.c"), ("collectives.c", "links.c")


def check(device: Device) -> None:
    if toolchain.zig() is None:
        raise QplanError(f"{device.place}: TVM's linker is not installed; pip install ziglang")


def with_code(module: Any, host: Any) -> Any:
    """A stage that returns only constants or inputs has no kernel, so TVM would want a C compiler."""
    if not any(isinstance(function, tirx.PrimFunc) for _, function in module.functions_items()):
        attributes = {"global_symbol": "nothing", "target": host}
        module["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(attributes)
    return module


def link_stage(
    source: str, kernels: Any | None, machine: str, folder: Path, name: str, in_group: bool = False
) -> str:
    """Links a stage's generated C with its kernels and the executor. Returns the file's name."""
    path = folder.absolute() / f"{name}.so"
    # The generated code only lists calls, so optimising it would gain nothing.
    objects = [toolchain.compile_c(source, machine, ("-O0",))]
    objects += [_shared_object(part, machine) for part in _EXECUTOR + _COLLECTIVES * in_group]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # a killed build leaves none elsewhere
        files = [Path(scratch, f"{number}.o") for number in range(len(objects))]
        for file, code in zip(files, objects, strict=True):
            file.write_bytes(code)
        if kernels is not None:
            files.append(Path(scratch, "kernels.o"))
            kernels.write_to_file(str(files[-1]))
        toolchain.lld(
            [*_FLAGS, "--gc-sections", "--strip-debug", "-Bsymbolic", "-o", str(path), *map(str, files)]
        )
    return _named_by_content(path)


def link_executable(executable: Any, folder: Path, name: str) -> str:
    """Links a library for TVM's virtual machine. Returns the file's name."""
    path = folder.absolute() / f"{name}.so"
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        executable.export_library(
            str(path),
            fcompile=lambda output, objects: toolchain.lld([*_FLAGS, "-o", output, *objects]),
            workspace_dir=scratch,
        )
    return _named_by_content(path)


@functools.cache
def _shared_object(name: str, machine: str) -> bytes:
    return toolchain.compile_c((toolchain.EXECUTOR / name).read_text("utf-8"), machine)


def _named_by_content(path: Path) -> str:
    return path.rename(path.with_suffix(f".{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}.so")).name
