"""CURVE keys: a pair for the runner and for each host. The public keys in a folder are its allow-list."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import zmq
import zmq.auth

from ..errors import BundleError
from .parts import RUNNER, part_name

_CURE = "make keys with `run.py keygen DIR`, and copy them as its output says"


@dataclass(frozen=True)
class Keys:
    folder: Path
    public: bytes
    secret: bytes

    @staticmethod
    def read(folder: Path, host: str | None) -> "Keys":
        """Those of a host, or of the runner."""
        path = folder / f"{part_name(host)}.key_secret"
        public, secret = _load(path)
        if secret is None:
            raise BundleError(f"{path}: it holds no secret key; {_CURE}")
        return Keys(folder, public, secret)

    def of(self, host: str) -> bytes:
        return _load(self.folder / f"{part_name(host)}.key")[0]

    def files(self, host: str) -> dict[str, bytes]:
        """Those that this host needs, by name."""
        paths = [*self.folder.glob("*.key"), self.folder / f"{part_name(host)}.key_secret"]
        return {path.name: path.read_bytes() for path in paths}

    def allowed(self) -> set[bytes]:
        return {_load(path)[0] for path in self.folder.glob("*.key")}


def generate(folder: Path, hosts: Iterable[str], bundle: Path) -> list[str]:
    """Makes the pairs that the folder lacks, and returns their names. It replaces none."""
    if folder.resolve().is_relative_to(bundle.resolve()):
        raise BundleError(
            f"{folder}: it is inside the bundle, which gets copied around; name a folder outside"
        )
    names = [RUNNER, *map(part_name, hosts)]
    new = [name for name in names if not any(folder.glob(f"{name}.key*"))]
    mask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in new:
            zmq.auth.create_certificates(folder, name)
    except OSError as error:
        raise BundleError(f"{folder}: {error.strerror}; name a folder that you can write") from error
    finally:
        os.umask(mask)
    return new


def _load(path: Path) -> tuple[bytes, bytes | None]:
    try:
        with path.open("rb"):  # for the system's own reason; pyzmq gives none
            public, secret = zmq.auth.load_certificate(path)
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}; {_CURE}") from error
    except (ValueError, IndexError) as error:
        raise BundleError(f"{path}: it is no key file; {_CURE}") from error
    try:
        derived = zmq.curve_public(secret or public)  # it fails on any text that is no key
        sound = len(public) == 40 and (secret is None or derived == public)
    except (zmq.ZMQError, ValueError):
        sound = False
    if not sound:
        raise BundleError(f"{path}: its key is damaged; copy it again")
    return public, secret
