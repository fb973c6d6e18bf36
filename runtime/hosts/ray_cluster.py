"""Has Ray place the workers on their hosts, ship their parts and restart them. No tensor meets Ray."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..engines.base import gist
from ..errors import BundleError
from ..format.manifest import FILE, Manifest
from . import ray_keeper
from .keys import Keys
from .parts import MARKER, held_part, names_in, part_name

_BLOCK_BYTES = 1 << 26
_PLACING_S = 600.0
_PYTHON_MATCH = "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL"


@contextlib.contextmanager
def launched(
    folder: Path, manifest: Manifest, hosts: Mapping[str, str], address: str, keys: Path, replicas: int
) -> Iterator[None]:
    """The workers serve for the length of the block. Ray ends them if this process dies."""
    if held_part(folder):
        raise BundleError(f"{folder}: Ray ships the parts from the whole bundle; run that one")
    secrets = {host: Keys.read(keys, host).files(host) for host in hosts}
    with _connected(address) as ray:
        nodes = {host: _node_of(ray, host, where) for host, where in hosts.items()}
        # Held here, so that a node that has lost its disk can fetch them again.
        parts = {host: _put_part(ray, folder, manifest, host) for host in hosts}
        actors = {
            host: ray.remote(num_cpus=0, max_restarts=-1, resources={f"node:{node}": 1e-3})(
                ray_keeper.Keeper
            ).remote(host, hosts[host].rpartition(":")[2], parts[host], secrets[host], replicas)
            for host, node in nodes.items()
        }
        for host, actor in actors.items():
            try:
                problem = ray.get(actor.problem.remote(), timeout=_PLACING_S)
            except ray.exceptions.RayError as error:
                problem = f"Ray cannot start its worker: {gist(error)}"
            if problem:
                raise BundleError(f"host {host} ({hosts[host]}): {problem}")
        yield


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Boards seldom share a patch release, and the one class that Ray sends them needs only the minor one.
    os.environ.setdefault(_PYTHON_MATCH, "minor")
    try:
        import ray
    except ImportError as error:
        raise BundleError(f"--ray needs Ray ({error}); run: {sys.executable} -m pip install ray") from error
    try:
        if address != "auto":  # Ray itself keeps trying for minutes, and takes "local" as a new cluster
            name, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), 5).close()
        ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        cure = "give the HOST:PORT of a running `ray start --head`"
        if "Version mismatch" in str(error):
            cure = "give every node the same release of Ray, and the same minor release of Python"
        raise BundleError(f"--ray {address}: {gist(error)}; {cure}") from error
    ray.cloudpickle.register_pickle_by_value(ray_keeper)  # no node has it yet
    try:
        yield ray
    finally:
        ray.shutdown()


def _node_of(ray: Any, host: str, address: str) -> str:
    nodes = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
    with contextlib.suppress(OSError):
        for found in socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), None):
            if found[4][0] in nodes:
                return str(found[4][0])
    raise BundleError(
        f"host {host} ({address}): Ray has no node there, only {', '.join(nodes)};"
        " run `ray start --address ...` on it"
    )


def _put_part(ray: Any, folder: Path, manifest: Manifest, host: str) -> dict[str, list[Any]]:
    """Each file's blocks, in Ray's store."""
    part = {MARKER: [ray.put(part_name(host).encode())]}
    for path, name in {**names_in(manifest, host), FILE: FILE}.items():
        with (folder / name).open("rb") as file:
            part[path] = []
            while block := file.read(_BLOCK_BYTES):
                part[path].append(ray.put(block))
    return part
