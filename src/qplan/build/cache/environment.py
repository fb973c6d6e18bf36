"""All that a build depends on beside what its user names: qplan's code, the tools, and the hardware."""

import functools
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

import qplan
from qplan.backends import BACKENDS
from qplan.build.cache import digests
from qplan.system import cpu
from qplan.target import system

_SOURCE_SUFFIXES = (".py", ".c", ".h", ".j2", ".yaml", ".txt", ".json")
_LIBRARIES = (
    *("torch", "torchvision", "transformers", "tokenizers", "numpy", "onnx", "onnx_ir", "onnxscript"),
    *("gguf", "peft", "timm", *(module for spec in BACKENDS.values() for module in spec.modules)),
)
_PROGRAMS = ("nvcc", "gcc")  # nvcc preprocesses with gcc
# These choose kernels, libraries or devices. Counts of threads do not: no result depends on one.
_VARIABLES = (
    *("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "OPENBLAS_CORETYPE"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("NPY_DISABLE_CPU_FEATURES", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "TVM_LIBRARY_PATH"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD"),
)
# A stage is verified on its accelerator if that is there, and on a stand-in if not.
_ACCELERATORS = ("dev/nvidia[0-9]*", "dev/dri/render*", "dev/accel/*", "dev/dxg", "dev/kfd")
_DRIVERS = (
    "proc/driver/nvidia/version",
    "proc/driver/nvidia/gpus/*/information",
    "sys/class/drm/*/device/device",
)


def digest() -> str:
    return digests.of_values(_software(), _programs(), _hardware(), [os.environ.get(n) for n in _VARIABLES])


def software_is_as_loaded() -> bool:
    """False once files have changed under this process, whose code is then no longer what they hold."""
    return _software() == _software.__wrapped__()


def source_files() -> dict[str, Path]:
    """qplan's own. In a checkout, some of its folders are links."""
    root = Path(qplan.__file__).parent
    paths = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    return {str(path.relative_to(root)): path for path in sorted(paths) if path.suffix in _SOURCE_SUFFIXES}


@functools.cache
def _software() -> str:
    """Hashes qplan's source and each package's RECORD, which tells apart two builds of one version."""
    infos = [info for folder in _import_folders() for info in sorted(folder.glob("*.*-info"))]
    # An editable install leaves this in the checkout, where only `python -m` would see it.
    packages = [(info.name, _read(info / "RECORD")) for info in infos if info.name != "qplan.egg-info"]
    own = [(name, _read(path)) for name, path in source_files().items()]
    python = sys.version, sys.flags.optimize, platform.libc_ver()[1]
    return digests.of_values(python, own, packages, [*map(_checkout, _LIBRARIES)])


def _checkout(library: str) -> list[object]:
    """Identifies the files of a library that runs from a checkout, where no RECORD speaks for them."""
    origin = (spec := importlib.util.find_spec(library)) and spec.origin
    if not origin or any((root := Path(origin).parent).parent.glob("*.dist-info")):
        return []
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".so") and path.is_file())
    return [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]


@functools.cache
def _import_folders() -> list[Path]:
    """As they were at first: a library or a model may add to them."""
    return list(dict.fromkeys(Path(entry).absolute() for entry in sys.path))


def _programs() -> list[object]:
    found = map(shutil.which, _PROGRAMS)
    return [path and (path, (status := Path(path).stat()).st_size, int(status.st_mtime)) for path in found]


def _hardware() -> list[object]:
    root = Path("/")
    return [
        platform.machine(),
        system.cpu_name(),
        cpu.flags(),
        [str(path) for pattern in _ACCELERATORS for path in sorted(root.glob(pattern))],
        [_read(path) for pattern in _DRIVERS for path in sorted(root.glob(pattern))],
    ]


def _read(path: Path) -> str | None:
    try:
        return digests.of_bytes(path.read_bytes())
    except OSError:
        return None
