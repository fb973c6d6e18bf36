"""The commands and options of `run.py` that concern other hosts."""

import argparse
import shlex
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from ..engines import on_cpu
from ..errors import BundleError, require
from ..format.manifest import Deployment, Manifest, read_manifest
from ..format.phases import DECODE
from ..hosts.parts import RUNNER, part_name
from ..links import REPLICA_PORTS, Links, require_links
from ..loader import MOST_SLOTS


def add_link_options(command: argparse.ArgumentParser) -> None:
    add, default = command.add_argument_group("workers").add_argument, Links()
    add("--keys", type=Path, metavar="DIR", help="from `keygen`; needed for any address but loopback")
    for name, seconds, text in (
        ("heartbeat", default.heartbeat_s, "a worker that misses three is lost"),
        ("deadline", default.deadline_s, "for a live worker to finish a pass"),
        ("wait", default.wait_s, "at the start, for workers that are absent"),
    ):
        add(f"--{name}", type=float, default=seconds, metavar="S", help=f"{text}; default: {seconds:g}")
    add("--ray", metavar="ADDRESS", help="have this Ray cluster ship, start and restart the workers")
    add("--replicas", type=int, default=1, metavar="N", help="copies of the whole pipeline")


def links_of(arguments: argparse.Namespace) -> Links:
    names = ("keys", "heartbeat", "deadline", "wait", "ray", "replicas")
    return Links(*(getattr(arguments, name) for name in names))


def add_commands(commands: Any) -> None:
    command = commands.add_parser("worker", help="serve one host's stages")
    command.set_defaults(on_folder=_worker)
    command.add_argument("--host", required=True, metavar="NAME", help="as the target names it")
    command.add_argument("--keys", type=Path, metavar="DIR", help="needed for any address but loopback")
    command.add_argument("--bind", metavar="HOST:PORT", help="default: the host's address in the target")
    command.add_argument(
        "--replica", type=int, default=0, metavar="K", help=f"adds K times {REPLICA_PORTS} to every port"
    )

    command = commands.add_parser("launch", help="have Ray keep every host's worker running")
    command.set_defaults(on_folder=_launch)
    command.add_argument("--ray", required=True, metavar="ADDRESS", help="HOST:PORT of the cluster's head")
    command.add_argument("--keys", required=True, type=Path, metavar="DIR", help="all those from `keygen`")
    command.add_argument("--replicas", type=int, default=1, metavar="N", help="copies of the whole pipeline")
    command.add_argument("--until-eof", action="store_true", help=argparse.SUPPRESS)  # the launcher's own

    command = commands.add_parser("keygen", help="make keys for the runner and each host")
    command.set_defaults(on_folder=_keygen)
    command.add_argument("folder", type=Path, metavar="DIR", help="outside the bundle")

    command = commands.add_parser("pack", help="write each machine's part, for scp or rsync")
    command.set_defaults(on_folder=_pack)
    command.add_argument("folder", type=Path, metavar="DIR", help="gets a folder for each part")
    command.add_argument(
        "--wheels", action="store_true", help="download what an offline board needs from pip"
    )
    command.add_argument(
        "--python", metavar="3.N", help="the boards' Python, with --wheels; default: this one"
    )
    command.add_argument(
        "--platform",
        action="append",
        default=[],
        metavar="[HOST=]ARCH",
        help="aarch64 or x86_64, with --wheels; repeatable; default: this machine's",
    )


def _worker(folder: Path, arguments: argparse.Namespace) -> None:
    manifest, host = read_manifest(folder), arguments.host
    if host not in (hosts := _with_hosts(manifest).hosts):
        raise BundleError(f"--host {host}: no stage is placed there; use {' or '.join(hosts)}")
    if not 0 <= arguments.replica < 64:
        raise BundleError(f"--replica {arguments.replica}: give a number from 0 to 63")
    require_links()
    from ..hosts.keys import Keys
    from ..hosts.sockets import check_exposure
    from ..hosts.worker import Worker
    from ..integrity.modules import hold_modules

    hold_modules()
    keys = Keys.read(arguments.keys, host) if arguments.keys else None
    worker = Worker(folder, manifest, host, keys, arguments.replica * REPLICA_PORTS)
    check_exposure(arguments.bind or worker.address, keys)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.stop())
    # A slot that is not used takes none of a CPU's memory. Having them ready saves loading twice.
    lazy = all(map(on_cpu, worker.stages))
    slots = max(manifest.overlap, MOST_SLOTS if lazy and DECODE in manifest.phases else 1)
    worker.serve(slots, arguments.bind)


def _launch(folder: Path, arguments: argparse.Namespace) -> None:
    manifest, replicas = read_manifest(folder), Links(replicas=arguments.replicas).replicas
    hosts = _with_hosts(manifest).hosts
    require("zmq")
    from ..hosts.launcher import READY
    from ..hosts.ray_cluster import launched

    with launched(folder, manifest, hosts, arguments.ray, arguments.keys, replicas):
        print(READY, flush=True)
        sys.stdin.read() if arguments.until_eof else threading.Event().wait()


def _keygen(folder: Path, arguments: argparse.Namespace) -> None:
    hosts = _with_hosts(read_manifest(folder)).hosts
    require("zmq")
    from ..hosts.keys import generate

    made, where = generate(arguments.folder, hosts, folder), shlex.quote(str(arguments.folder))
    print(f"made keys for {', '.join(made)} in {where}" if made else f"{where} has every key already")
    print("give each machine every *.key, which is the allow-list, and only its own secret:")
    for name in (RUNNER, *map(part_name, hosts)):
        print(f"  {name}.key_secret")


def _pack(folder: Path, arguments: argparse.Namespace) -> None:
    from ..hosts.pack import Wheels, pack

    if (arguments.python or arguments.platform) and not arguments.wheels:
        raise BundleError("--python and --platform choose wheels; add --wheels")
    manifest = read_manifest(folder)
    wheels = Wheels.parse(arguments.python, arguments.platform, manifest) if arguments.wheels else None
    for part, size in pack(folder, manifest, arguments.folder, wheels):
        print(f"wrote {shlex.quote(str(part))} ({size / 2**20:.1f} MiB)")
    print("copy each to its machine, and run there: python3 PART/install.py")


def _with_hosts(manifest: Manifest) -> Deployment:
    if not (manifest.deployment and manifest.deployment.hosts):
        raise BundleError(
            "this bundle runs in one process; give a device a `host` in the target, and compile"
        )
    return manifest.deployment
