"""The command line of a kit's `run.py`."""

import argparse
import itertools
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BundleError, require
from . import results
from .kit import Kit, other_releases, read_kit
from .timing import measure

if TYPE_CHECKING:
    from ..hosts.keys import Keys


def main(folder: Path, argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(folder, read_kit(folder), arguments))
    except BundleError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    description = "Times this kit's models, and prints the results for `qplan calibrate --results`."
    parser = argparse.ArgumentParser(description=description)
    parser.set_defaults(command=_time_models)
    commands = parser.add_subparsers(metavar="COMMAND")
    keygen = commands.add_parser("keygen", help="make keys for the runner and each host")
    keygen.set_defaults(command=_keygen)
    keygen.add_argument("keys", type=Path, metavar="DIR", help="outside the kit")
    echo = commands.add_parser("echo", help="answer `links` on this host, until it is stopped")
    echo.set_defaults(command=_echo)
    echo.add_argument("--host", required=True, metavar="NAME", help="as the target names it")
    echo.add_argument("--bind", metavar="HOST:PORT", help="default: the host's address in the target")
    links = commands.add_parser("links", help="time the links from here to the hosts that run `echo`")
    links.set_defaults(command=_time_links)
    links.add_argument("--host", metavar="NAME", help="this machine, if it is not the runner's")
    links.add_argument("--to", action="append", metavar="NAME", help="repeatable; default: every other host")
    for command in (echo, links):
        command.add_argument("--keys", type=Path, metavar="DIR", help="needed for any address but loopback")
    return parser


def _time_models(folder: Path, kit: Kit, _arguments: argparse.Namespace) -> int:
    if not (entries := kit["entries"]):
        raise BundleError("this kit has no models, only links; run `run.py echo` and `run.py links`")
    for warning in other_releases(folder):
        print(f"warning: {warning}", file=sys.stderr)
    for _, members in itertools.groupby(entries, lambda entry: entry["group"]):
        group = list(members)
        labels = (f"{entry['device']} ({entry['backend']}, {entry['weights']})" for entry in group)
        print(f"timing {', '.join(labels)}", file=sys.stderr, flush=True)
        measure(folder, group, kit["settings"])
        for failure in (entry["failure"] for entry in group if "failure" in entry):
            print(f"not measured: {failure}", file=sys.stderr)
    print(json.dumps(results("kit", entries=entries)))
    if all("failure" in entry for entry in entries):
        raise BundleError(f"nothing was measured: {entries[0]['failure']}")
    return 0


def _keygen(folder: Path, kit: Kit, arguments: argparse.Namespace) -> int:
    require("zmq")
    from ..hosts.keys import generate

    generate(arguments.keys, kit["hosts"], folder)
    print(f"give each machine every .key file in {arguments.keys}, and its own .key_secret")
    return 0


def _echo(_: Path, kit: Kit, arguments: argparse.Namespace) -> int:
    address, keys = _address(kit, arguments.host), _keys(arguments)
    from .links import echoing

    with echoing(arguments.bind or address, keys) as loop:
        signal.signal(signal.SIGTERM, lambda *_: loop.stop())
        print(f"echoing at {arguments.bind or address}; stop it with Ctrl-C", file=sys.stderr, flush=True)
        loop.run()
    return 0


def _time_links(_: Path, kit: Kit, arguments: argparse.Namespace) -> int:
    here = [] if arguments.host is None else [arguments.host]
    others = [name for name in dict.fromkeys(arguments.to or kit["hosts"]) if name not in here]
    addresses, keys = {name: _address(kit, name) for name in (*here, *others)}, _keys(arguments)
    if not others:
        raise BundleError("there is no other host to time a link to; give the target's devices a `host`")
    from ..hosts.wires import WiringError
    from .links import time_exchanges, time_frames

    links: list[dict[str, object]] = []
    for name in others:
        ends = {each: addresses[each] for each in (*here, name)}
        links.append({"hosts": ends, "trips": time_frames(name, addresses[name], keys)})
        try:
            links[-1]["exchanges"] = time_exchanges(name, addresses[name], keys)
        except WiringError as error:
            print(
                f"warning: {name}: {error}, so a group's exchange is not timed, and no group can run there;"
                " if a firewall is in the way, open that port",
                file=sys.stderr,
            )
    print(json.dumps(results("kit", links=links)))
    return 0


def _address(kit: Kit, host: str) -> str:
    if host not in kit["hosts"]:
        raise BundleError(f"the target has no host {host}; it has {', '.join(kit['hosts']) or 'none'}")
    return str(kit["hosts"][host])


def _keys(arguments: argparse.Namespace) -> "Keys | None":
    require("zmq")
    require("nacl")
    from ..hosts.keys import Keys

    return Keys.read(arguments.keys, arguments.host) if arguments.keys else None
