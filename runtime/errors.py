"""Failures that the user of a bundle can act on."""

import importlib
import numbers
from collections.abc import Sequence
from types import ModuleType

# Where pip's name is not the module's.
_PACKAGES = {
    "PIL": "pillow",
    "tvm_ffi": "apache-tvm",
    "zmq": "pyzmq",
    "nacl": "pynacl",
    "python_multipart": "python-multipart",
    "prometheus_client": "prometheus-client",
}


class BundleError(Exception):
    """Bad input, a damaged bundle, or a machine that cannot run it."""

    exit_status = 2

    def again(self) -> "BundleError":
        """A copy to raise elsewhere: one exception would gather every traceback that it passes through."""
        copy = type(self).__new__(type(self), *self.args)
        vars(copy).update(vars(self))
        return copy


class GrammarError(BundleError):
    """A JSON schema or a grammar that cannot be enforced."""


class ContextError(BundleError):
    """A prompt's images alone take more tokens than the context holds."""


class ChangedError(BundleError):
    """The bundle's files have changed since it was opened."""


class StageError(BundleError):
    """A stage failed, whatever its input. A plan without these devices may still answer."""

    def __init__(self, message: str, devices: Sequence[str]) -> None:
        super().__init__(message)
        self.devices = devices


class LostError(StageError):
    """The link to a worker is down."""


class WrongResultError(BundleError):
    """The stages ran, and their result cannot be right."""

    exit_status = 4


def not_finite(place: str) -> WrongResultError:
    return WrongResultError(
        f"{place} gave NaN or infinity; run `run.py check`, and try this input in PyTorch"
    )


def check_count(name: str, number: object) -> None:
    if not isinstance(number, numbers.Integral) or number < 1:
        raise BundleError(f"{name} is {number}; it must be a whole number of 1 or more")


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top = module.partition(".")[0]
        raise BundleError(
            f"{_PACKAGES.get(top, top)} is needed, and cannot be imported ({error});"
            " in the bundle's folder, with a virtual environment active, run: pip install -r requirements.txt"
        ) from error
