"""Notices when weights are overwritten under the engines, which map their files and do not copy them.

A file that is replaced or deleted stays whole for whoever has it mapped. One that is written in place
changes at once, and reading it while it is cut short ends the process with SIGBUS.
"""

import contextlib
import ctypes
import functools
import io
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Collection
from pathlib import Path

from ..errors import BundleError, ChangedError
from ..format.manifest import check_files
from .files import Files
from .memo import stamp_of

_IN_MODIFY = 2
_PERIOD_S = 1.0  # for what inotify cannot see, such as another machine's write to a network share
_EARLY_CHECKS = 4  # look at every file. A process that ends by then is spared closing inotify, which is slow
_FAREWELL_S = 2.0  # after SIGBUS, for a server to tell its clients
_watches: "weakref.WeakSet[WeightsWatch]" = weakref.WeakSet()
_dying = threading.Lock()


class WeightsWatch:
    """A `with` block around a pass raises, before the pass or after it, if the weights are not the bundle's.

    `fault` is then set for good.
    """

    def __init__(self, files: Files) -> None:
        self._files, self._lock, self._due_s = files, threading.Lock(), 0.0
        self._seen: dict[str, os.stat_result] = {}
        self._events: io.FileIO | None = None
        self._checks = 0
        self._folder = str(files.folder)
        self.fault: ChangedError | None = None

    def start(self) -> None:
        """To call while the files are known to be right, just before the engines load."""
        if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
            # By its descriptor, since an update renames the folder and puts another in its place.
            descriptor = os.open(self._files.folder, os.O_PATH)
            weakref.finalize(self, os.close, descriptor)
            self._folder = f"/proc/self/fd/{descriptor}"
        self._seen = {name: self._status(name) for name in self._files.listed if "stages/" in name}
        self._checks = 0
        if self._seen and sys.platform == "linux":
            _catch_sigbus()
            _watches.add(self)

    def __enter__(self) -> None:
        self.check()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # it also explains why a pass failed
            self.check()

    def check(self) -> None:
        with self._lock:
            self._checks += 1
            if self._checks == _EARLY_CHECKS:
                self._listen()
            written = self._checks <= _EARLY_CHECKS
            while self._events and self._ready.poll(0):
                self._events.read(4096)
                written = True
            if not self.fault and (written or time.monotonic() > self._due_s):
                self._look()
                self._due_s = time.monotonic() + _PERIOD_S
        if self.fault:
            raise self.fault.again()

    def touched(self) -> dict[str, os.stat_result]:
        """The files that may have been written in place."""
        found = {}
        for name, before in self._seen.items():
            with contextlib.suppress(OSError):
                now = self._status(name)
                if now.st_ino == before.st_ino and stamp_of(now) != stamp_of(before):
                    found[name] = now
        return found

    def mapped(self, names: Collection[str]) -> list[str]:
        """Those that an engine still reads; all, where the system does not say."""
        try:
            maps = Path("/proc/self/maps").read_bytes() if names else b""
        except OSError:
            return list(names)
        paths = {name: os.fsencode(Path(self._folder, name).resolve()) for name in names}
        return [name for name, path in paths.items() if path.replace(b"\n", rb"\012") + b"\n" in maps]

    def blame(self, name: str) -> None:
        self.fault = ChangedError(
            f"{Path(self._folder).resolve() / name}: it was overwritten while in use; start again once the"
            " bundle is whole. To update one that runs, copy the new one beside it, rename the two, and"
            " restart"
        )

    def _status(self, name: str) -> os.stat_result:
        return os.stat(f"{self._folder}/{name}")  # noqa: PTH116  (pathlib is several times slower)

    def _listen(self) -> None:
        if not self._seen or sys.platform != "linux":
            return
        if self._events is None and (descriptor := _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self._events, self._ready = io.FileIO(descriptor), select.poll()
            self._ready.register(descriptor, select.POLLIN)
            weakref.finalize(self, self._events.close)
        if self._events:
            for path in (os.fsencode(f"{self._folder}/{name}") for name in self._seen):
                _libc().inotify_add_watch(self._events.fileno(), path, _IN_MODIFY)

    def _look(self) -> None:
        """Goes on if the same bytes were written again, or if no engine still reads the file."""
        touched = self.touched()
        for name in self.mapped(touched):
            try:
                check_files(Path(self._folder), {name: self._files.listed[name]}, hashes=True)
            except (BundleError, OSError):
                if Path(self._folder, name).exists():  # deleting it meanwhile does no harm
                    self.blame(name)
                    return
        self._seen |= touched


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _catch_sigbus() -> object:
    """Unless the program has a handler. One from `signal` would wait for the engine's call, which never ends.

    Returns the callback, for the cache to keep alive.
    """
    action = (ctypes.c_void_p * 32)()  # a `struct sigaction`, which begins with the handler
    if _libc().sigaction(signal.SIGBUS, None, action) or action[0]:
        return None
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_sigbus)
    _libc().signal(signal.SIGBUS, callback)
    return callback


def _on_sigbus(number: int) -> None:
    """It runs in the thread that read the file, and never returns to it."""
    _dying.acquire()  # an engine's other threads come too
    for watch in list(_watches):
        if name := next(iter(watch.mapped(watch.touched())), None):
            watch.blame(name)
            try:
                os.write(2, f"error: {watch.fault}\n".encode(errors="backslashreplace"))
                time.sleep(_FAREWELL_S)
            finally:
                os._exit(ChangedError.exit_status)
    _libc().signal(number, None)
    os.kill(os.getpid(), number)
