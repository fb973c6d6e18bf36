import ctypes
import fcntl
import functools
import gc
import logging
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import qplan  # noqa: F401  (turns the engines' telemetry off before any test imports them)

gc.set_threshold(20_000)  # as the command does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_FIRST = ("test_real_models.py", "builds/", "backends/", "models/", "operators/", "boards/")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that neither process is left to finish a long one alone."""
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(_FIRST))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Nothing goes to the user's cache or, like a lock file, to their folder. Downloads are still shared."""
    from huggingface_hub.constants import HF_HOME

    from qplan.build.cache.store import Store, default_folder

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("QPLAN_BUSY_SHARE", "1")  # the other test processes must not void probes and trials
        Store(default_folder()).set_limit(0)  # many tests patch the compiler, which no key can see
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    """By name, a tiny random decoder as save_pretrained writes it."""
    import zoo

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        zoo.decoder(name).save_pretrained(folder)
        if name == "llama":
            zoo.tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def compile_once(tmp_path_factory):
    """`harness.compile_to` a new folder, tracing each model only the first time."""
    from harness import compile_to

    from qplan.build import frontend

    programs, trace, canonicalise = {}, frontend.trace, frontend.canonicalise

    def traced(model, max_context=0):
        if (key := (model.place, model.inputs, max_context)) not in programs:
            programs[key] = canonicalise(trace(model, max_context))
        return programs[key]

    def build(*arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(frontend, "trace", traced)
            patch.setattr(frontend, "canonicalise", lambda program, hook: program)
            return compile_to(tmp_path_factory.mktemp("bundle"), *arguments, **options)

    build.forget = programs.clear
    return build


@pytest.fixture(scope="session")
def decoder_bundle(decoder_folder, compile_once, tmp_path_factory):
    """By name, split and precisions, that decoder's bundle. Tests must not change it."""

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    @functools.cache
    def build(name, split, weights="fp32", cache=None):
        """Whichever of the test processes asks first builds it, and notes where."""
        with (shared / f"{name} {split} {weights} {cache}").open("a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            if not os.fstat(note.fileno()).st_size:
                # Large random weights lose far more at int4 than trained ones do.
                note.write(
                    str(compile_once(decoder_folder(name), split, weights=weights, cache=cache, kl=10.0))
                )
            note.seek(0)
            return Path(note.read())

    return build


@pytest.fixture
def log():
    """What the runtime logs."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("qplan").addHandler(handler)
    yield lines
    logging.getLogger("qplan").removeHandler(handler)


@pytest.fixture
def host_as_gpu(monkeypatch):
    """Gives ONNX Runtime's CUDA engine the host's memory in place of the GPU's."""
    from qplan.runtime.engines import onnx_cuda

    def fill(address, pitch, byte, width, height):
        for row in range(height.value):
            ctypes.memset(address.value + row * pitch.value, byte, width.value)

    runtime = SimpleNamespace(
        cudaSetDevice=lambda _: 0,
        cudaMemcpy=lambda target, source, size, _: ctypes.memmove(target, source, size) and 0,
        cudaMemset2D=fill,
        cudaDeviceSynchronize=lambda: 0,
    )
    monkeypatch.setattr(onnx_cuda, "_cuda", lambda: runtime)
    monkeypatch.setattr(onnx_cuda, "_DEVICE", "cpu")
