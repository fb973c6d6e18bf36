"""Failures that the user of a bundle can act on."""

import importlib
from types import ModuleType


class BundleError(Exception):
    """Bad input, a damaged bundle, or a machine that cannot run it."""

    exit_status = 2


class WrongResultError(BundleError):
    """The stages ran, and their result cannot be right."""

    exit_status = 4


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BundleError(
            f"{module} cannot be imported ({error}); run: pip install -r requirements.txt"
        ) from error
