"""Failures that the user can act on. Each message gives the place, the cause and the cure."""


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


class MismatchError(QplanError):
    """The emitted stages do not compute what the model does."""

    exit_status = 4


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, short enough for the middle of a message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300].rstrip(".:") if lines else type(error).__name__
