"""Failures that the user can act on. Each message gives the place, the cause and the cure."""

import re

# As the system, a linker and the engines' allocators word them.
_EXHAUSTED = re.compile(
    "no space left on device|disk quota exceeded|cannot allocate memory|memory exhausted|bad_alloc"
    "|terminated with signal 9|killed signal terminated",
    re.IGNORECASE,
)


class QplanError(Exception):
    """Bad input: a model, a target or an option."""

    exit_status = 2


class EngineError(QplanError):
    """An engine cannot compile, load or run a stage. Another engine may."""

    def __init__(self, message: str, device: str | None = None, backend: str = "") -> None:
        super().__init__(message)
        self.device, self.backend = device, backend  # where they are known


class NoPlanError(QplanError):
    """No plan fits the devices and meets the limits."""

    exit_status = 3


class NoRoomError(NoPlanError):
    """No plan fits in memory, whatever the limits."""


class MismatchError(QplanError):
    """The emitted stages do not compute what the model does."""

    exit_status = 4


class TraceError(MismatchError):
    """The traced graph does not compute what the model does, so no engine can."""


class ThresholdError(QplanError):
    """`qplan diff` found a change past its threshold."""

    exit_status = 5


def raise_if_exhausted(error: BaseException, place: str) -> None:
    """A machine that runs out of disk or memory says nothing of the engine that met it."""
    cause: BaseException | None = error
    while cause:
        if (found := _EXHAUSTED.search(str(cause))) or isinstance(cause, MemoryError):
            raise QplanError(
                f"{place}: this machine ran out of disk or memory ({found[0] if found else 'MemoryError'});"
                " free some, and compile again"
            ) from error
        cause = cause.__cause__


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, short enough for the middle of a message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300].rstrip(".:") if lines else type(error).__name__
