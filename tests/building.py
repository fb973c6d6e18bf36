"""Small builds, and faults to put in their way. A fork can run each function here."""

import ctypes
import errno
import hashlib
import importlib
import os
import shutil
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import torch

import qplan
from qplan.build.cache.store import Store, default_folder

X = "x=float32[batch:1..4,16]"
FIGURES = "peak_flops: 50 GFLOP/s, bandwidth: 10 GB/s, memory: 1 GiB"
BOARD = "devices:\n" + "".join(f"  {name}: {{backend: onnx, {FIGURES}}}\n" for name in "abc")
_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.utime", "fcntl.flock"}
_CLONE_NEWNS, _MS_REC, _MS_PRIVATE = 0x20000, 0x4000, 0x40000


def save_model(path="model.pt", seed=0, last=None, width=16):
    """Four layers. `last` seeds the last one apart, as tuning a head would."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(*sizes) for sizes in ((16, width), (width, width), (width, 16))]
        torch.manual_seed(seed if last is None else last)
        torch.save(torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Linear(16, 4)), path)


def build(options={}):  # noqa: B006
    """What the cache gave, or else the refusal."""
    try:
        return summary_of(options)["reused"]
    except qplan.QplanError as error:
        return str(error)


def summary_of(options):
    given = {"model": "model.pt", "inputs": [X], "target": "board.yaml", "split": "a", **options}
    return qplan.compile(**given).as_dict()


def build_on_one_cpu(options):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return build(options)


def hashes(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def litter():
    """Here and in the cache: hidden files, and blobs that no entry lists."""
    folder = default_folder()
    listed = b"".join(path.read_bytes() for path in folder.glob("entries/*"))
    strays = [path for path in folder.glob("blobs/*") if path.name.encode() not in listed]
    return [*Path().glob(".*"), *strays]


def build_until(options, moment=None, fault="kill"):
    """A moment is a line that changes a file, and how often it has run. With none, this lists them all.

    From that moment, the process is dead or its disk is full.
    """
    counts, moments, turn = Counter(), [], threading.Lock()

    def hook(event, arguments):
        if event not in _CHANGES or (event == "open" and not arguments[2] & os.O_ACCMODE):
            return
        frame = sys._getframe(1)
        while frame and not frame.f_globals["__name__"].startswith("qplan."):
            frame = frame.f_back
        if frame is None or "__pycache__" in str(arguments[0]):
            return
        with turn:
            counts[site := f"{frame.f_globals['__name__']}:{frame.f_lineno} {event}"] += 1
            moments.append([site, counts[site]])
        if moment in moments and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if moment in moments and event in ("open", "os.mkdir") and not Path(arguments[0]).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)
    outcome = build(options)
    return outcome if moment else moments


def build_on_small_disks(options, spare_sizes):
    """The bundle and the cache share a tmpfs that only this process sees. None if it may not mount one."""
    (disk := Path("disk").absolute()).mkdir()
    libc = ctypes.CDLL(None)
    private = not libc.unshare(_CLONE_NEWNS) and not libc.mount(b"", b"/", b"", _MS_REC | _MS_PRIVATE, None)
    if not private or libc.mount(b"tmpfs", bytes(disk), b"tmpfs", 0, b"size=16m"):
        return None
    os.environ["XDG_CACHE_HOME"] = str(disk / "cache")
    options, results = {**options, "output": disk / "build"}, []
    for spare in spare_sizes:
        Store(default_folder()).clear()
        shutil.rmtree(disk / "build", ignore_errors=True)
        shutil.copytree("old", disk / "build")
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - spare))
        outcome, left = build(options), hashes(disk / "build")
        strays = [*litter(), *disk.glob(".*")]
        (disk / "ballast").unlink()
        build(options)
        results.append([outcome, left, [*map(str, strays)], hashes(disk / "build")])
    return results


def save_instance(module, name):
    sys.path.insert(0, str(Path.cwd()))
    torch.save(getattr(importlib.import_module(module), name)(), f"{module}.pt")


def build_from_here(options):
    """As `python -m qplan` would, with this folder on the path."""
    sys.path.insert(0, str(Path.cwd()))
    return build(options)
