"""One request on two workers of one core each, as a tensor-parallel group and as a pipeline.

The baseline is one such worker. The ceiling is two threads in one process, which share memory and no link.
"""

import argparse
import contextlib
from pathlib import Path

from benchmarks.deployment import pinned, rpc
from benchmarks.deployment.setting import compiled, parser, spread
from models import Model

_BASELINE, _CEILING = "one worker", "two threads"
_PEER = "llama.cpp, one server"
_PEERS = {
    _PEER: (pinned.NAMES[:1], "LAYER"),
    "llama.cpp, two servers by layer": (pinned.NAMES, "LAYER"),
    "llama.cpp, two servers by tensor": (pinned.NAMES, "TENSOR"),
}


def main() -> None:
    arguments = parser(__doc__, rounds=20)
    arguments.add_argument("--prompt", type=int, default=128, help="tokens")
    arguments.add_argument("--prefills", type=int, default=6, help="rounds of prefill")
    arguments.add_argument("--delay", type=float, default=0, help="of the link, one way, in ms")
    arguments.add_argument("--splits", nargs="+", choices=("group", "pipeline"), default=["group"])
    arguments.add_argument("--rpc", action="store_true", help="with llama.cpp's RPC servers, at Q4_0")
    given = arguments.parse_args()
    model = Model(given.model, given.work.resolve())
    whole, folders = compiled(given, "whole", {}), _on_workers(given)
    if given.rpc:
        rpc.prepared(model)
    if given.prepare:
        return
    with contextlib.ExitStack() as stack:
        field: dict[str, pinned.Timed] = {
            name: stack.enter_context(pinned.on_workers(folder, given.delay))
            for name, folder in folders.items()
        }
        field[_CEILING] = stack.enter_context(pinned.in_process(whole, 2))
        for name, (hosts, split) in _PEERS.items() if given.rpc else ():
            field[name] = stack.enter_context(rpc.on_servers(model, hosts, split, given.delay))
        decode = pinned.decode_rates(field, given.prompt, given.rounds)
        prefill = pinned.prefill_rates(field, given.prompt, given.prefills)
    print(f"| phase | | tokens/s | over its {_BASELINE} | over {_CEILING} |\n|---|---|---|---|---|")
    for phase, rates in (("decode", decode), ("prefill", prefill)):
        for name, own in rates.items():
            ratios = [
                spread([a / b for a, b in zip(own, rates[other], strict=True)], 3)
                for other in (_PEER if name in _PEERS else _BASELINE, _CEILING)
            ]
            print(f"| {phase} | {name} | {spread(own, 1)} | {' | '.join(ratios)} |")


def _on_workers(given: argparse.Namespace) -> dict[str, Path]:
    single, first = argparse.Namespace(**vars(given) | {"threads": 1}), pinned.NAMES[0]
    folders = {_BASELINE: compiled(single, "one", {first: pinned.HOSTS[first]})}
    for name in given.splits:
        folders[name] = compiled(single, name, pinned.HOSTS, "+" if name == "group" else ",")
    return folders


if __name__ == "__main__":
    main()
