"""A bundle's files as its manifest lists them. Each is hashed once, and again only if it changes."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..errors import BundleError, ChangedError
from ..format.manifest import FILE, File, check_files
from .memo import Memo, Stamp, stamp_of

_NOTED_BYTES = 2**30  # more takes long enough to explain
_THREADS = 4
_DOUBTED = (-1, 0, 0)  # the stamp of no file
# A write within the same tick of a file system's clock leaves the stamp as it was. FAT's tick is 2 s.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Files:
    """Checks the sizes of `listed` at once, and their hashes when they are first read."""

    def __init__(self, folder: Path, listed: Mapping[str, File]) -> None:
        self.folder = folder.resolve()
        odd = {
            name: file for name, file in listed.items() if (self._stamp(name) or _DOUBTED)[0] != file.bytes
        }
        check_files(folder, odd, hashes=False)
        self.listed = {**listed, FILE: File.of(folder / FILE)}
        self.digest = self.listed[FILE].sha256
        self._unsaved_bytes = 0

    @functools.cached_property
    def memo(self) -> Memo:
        return Memo(self.folder, self.digest)

    @contextlib.contextmanager
    def reading(self, *names: str | None) -> Iterator[None]:
        """Raises unless these files, or else all, are the bundle's from the block's start to its end."""
        wanted = [name for name in names if name in self.listed] if names else self.listed
        before = self.verify(wanted)
        if not names:
            self.save()
        try:
            yield
        finally:  # also explains why a file that changed could not be loaded
            if changed := next((name for name in wanted if self._stamp(name) != before[name]), None):
                raise ChangedError(f"{self.folder / changed}: it changed while it was read; start again")

    def is_intact(self, *names: str) -> bool:
        """Whether these files, or else all, are still those of the bundle that was opened."""
        try:
            self.verify(names or self.listed)
        except BundleError:
            return False
        return True

    def verify(self, names: Collection[str], afresh: bool = False) -> dict[str, Stamp | None]:
        """Hashes those whose stamp has not been seen with the right hash. Returns every stamp."""
        stamps, now_ns = {name: self._stamp(name) for name in names}, time.time_ns()
        unknown = [
            name
            for name, stamp in stamps.items()
            if afresh or not stamp or stamp != self.memo.files.get(name)
        ]
        try:
            self._hash(unknown)
        except (BundleError, OSError) as error:
            raise self._explained(error, unknown) from None
        for name in unknown:
            if (stamp := stamps[name]) and _is_settled(stamp, now_ns):
                self.memo.files[name] = stamp
                self._unsaved_bytes += stamp[0] + 1
        return stamps

    def save(self) -> None:
        """Remembers the hashes that have matched, for later starts."""
        unsaved, self._unsaved_bytes = self._unsaved_bytes, 0
        if unsaved and not self.memo.save() and unsaved > _NOTED_BYTES:
            print(
                "note: no folder can be written, so every start will check those hashes again;"
                " set XDG_CACHE_HOME to one that can",
                file=sys.stderr,
            )

    def _hash(self, names: Collection[str]) -> None:
        def check(name: str) -> None:
            check_files(self.folder, {name: self.listed[name]}, hashes=True)

        if (size := sum(self.listed[name].bytes for name in names)) > _NOTED_BYTES:
            print(f"note: checking the hashes of {size / 2**30:.1f} GiB in {self.folder}", file=sys.stderr)
        if len(names) <= 2:
            list(map(check, names))
            return
        from concurrent.futures import ThreadPoolExecutor  # later starts are quicker without

        pool = ThreadPoolExecutor(_THREADS)
        try:
            list(pool.map(check, names))
        finally:
            pool.shutdown(cancel_futures=True)

    def _explained(self, error: BundleError | OSError, names: Collection[str]) -> BundleError:
        with contextlib.suppress(OSError):
            if File.of(self.folder / FILE) != self.listed[FILE]:
                return ChangedError(
                    f"{self.folder}: it holds another bundle than the one that was opened; start again"
                )
        # Damage that leaves the stamp alone is found only by `check`. Later starts must find it too.
        if stale := [name for name in names if self.memo.files.get(name) == self._stamp(name) is not None]:
            self.memo.files |= dict.fromkeys(stale, _DOUBTED)
            self.memo.save()
        if isinstance(error, OSError):
            return BundleError(f"{error.filename or self.folder}: {error.strerror}; copy the bundle again")
        return error

    def _stamp(self, name: str) -> Stamp | None:
        try:
            return stamp_of(os.stat(f"{self.folder}/{name}"))  # noqa: PTH116  (pathlib is several times slower)
        except OSError:
            return None


def _is_settled(stamp: Stamp, now_ns: int) -> bool:
    """Whether any later write would change it."""
    changed_ns = stamp[2]
    return abs(now_ns - changed_ns) > (_FINE_TICK_NS if changed_ns % 10_000_000 else _COARSE_TICK_NS)
