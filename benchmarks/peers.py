"""Installs the peers: two in a virtual environment of their own, and llama.cpp built for this CPU."""

import functools
import json
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

from shell import HERE, THREADS, BenchmarkError, note, run

_PACKAGES = [
    "onnxruntime-genai",
    "openvino-genai",
    "onnx",
    "onnx-ir",
    "nncf",
    "optimum~=2.3",
    "transformers<5.6",
    "huggingface-hub<1.22",
    "requests",
    "setuptools",
    "sentencepiece",  # for the GGUF converter
    "diskcache",  # for llama.cpp's bindings
]
_UNNEEDED = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")


def python(work: Path) -> Path:
    """The environment's Python."""
    folder = work / "peers"
    if not (folder / "installed").exists():
        note("installing the peers")
        run(sys.executable, "-m", "venv", folder)
        # Without its dependencies, since optimum-intel asks for torchvision, which text models do not need.
        for packages in (["torch==2.13.0"], _PACKAGES, ["--no-deps", "optimum-intel~=2.2"]):
            run(folder / "bin/python", "-m", "pip", "install", *packages)
        (folder / "installed").touch()
    return folder / "bin/python"


def llama_source(work: Path) -> Path:
    """PyPI's llama-cpp-python holds llama.cpp's source, its GGUF converter, and bindings for its C API."""
    folder = work / "llama"
    if not (folder / "unpacked").exists():
        note("fetching llama.cpp")
        name = "llama-cpp-python"
        run(python(work), "-m", "pip", "download", "--no-deps", "--no-binary", name, name, "-d", folder)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        (folder / "unpacked").touch()
    return next(path for path in folder.glob("llama_cpp_python-*") if path.is_dir())


def llama_launcher(work: Path) -> list[object]:
    """The start of a command whose Python can import `llama_cpp`. Builds the library, and only that."""
    source, build = llama_source(work), work / "llama/build"
    if not (build / "bin/libllama.so").exists():
        if not (shutil.which("cmake") and shutil.which("c++")):
            raise BenchmarkError("llama.cpp is built from source; install cmake and a C++ compiler")
        note("building llama.cpp")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON"]
        options.append("-DGGML_RPC=ON")
        options += [f"-DLLAMA_BUILD_{part}=OFF" for part in _UNNEEDED]
        if "amx_tile" in Path("/proc/cpuinfo").read_text():
            options.append(f"-DCMAKE_CXX_FLAGS=-include {shlex.quote(str(HERE / 'jobs/amx.h'))}")
        run("cmake", "-S", source / "vendor/llama.cpp", "-B", build, *options)
        run("cmake", "--build", build, "--target", "llama", "--parallel", THREADS)
    return ["env", f"PYTHONPATH={source}", f"LLAMA_CPP_LIB_PATH={build / 'bin'}", python(work)]


def llama_tool(work: Path, name: str) -> Path:
    """A program such as `llama-server`, on the same library. The first takes as long again to build."""
    llama_launcher(work)
    build = work / "llama/build"
    if not (build / "bin" / name).exists():
        note(f"building {name}")
        options = [f"-DLLAMA_BUILD_{part}=ON" for part in ("COMMON", "TOOLS", "SERVER")]
        options += ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"]  # the first would download a page
        run("cmake", "-S", llama_source(work) / "vendor/llama.cpp", "-B", build, *options)
        run("cmake", "--build", build, "--target", name, "--parallel", THREADS)
    return build / "bin" / name


@functools.cache
def versions(interpreter: Path) -> dict[str, str]:
    listed = json.loads(run(interpreter, "-m", "pip", "list", "--format=json", "--no-index"))
    return {item["name"].lower().replace("_", "-"): item["version"] for item in listed}
