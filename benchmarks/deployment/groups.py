"""One request on two workers of one core each, as a tensor-parallel group and as a pipeline.

The baseline is one such worker. The ceiling is two threads in one process, which share memory and no link.
"""

import argparse
import contextlib
from pathlib import Path

from benchmarks.deployment import pinned
from benchmarks.deployment.setting import compiled, parser, spread

_BASELINE, _CEILING = "one worker", "two threads"


def main() -> None:
    arguments = parser(__doc__, rounds=40)
    arguments.add_argument("--prompt", type=int, default=128, help="tokens")
    arguments.add_argument("--prefills", type=int, default=7, help="rounds of prefill")
    arguments.add_argument("--delay", type=float, default=0, help="of the link, one way, in ms")
    arguments.add_argument("--splits", nargs="+", choices=("group", "pipeline"), default=["group"])
    given = arguments.parse_args()
    whole, folders = compiled(given, "whole", {}), _on_workers(given)
    if given.prepare:
        return
    with contextlib.ExitStack() as stack:
        field = {
            name: stack.enter_context(pinned.on_workers(folder, given.delay))
            for name, folder in folders.items()
        }
        field[_CEILING] = stack.enter_context(pinned.in_process(whole, 2))
        decode = pinned.decode_rates(field, given.prompt, given.rounds)
        prefill = pinned.prefill_rates(field, given.prompt, given.prefills)
    print(f"| phase | | tokens/s | over {_BASELINE} | over {_CEILING} |\n|---|---|---|---|---|")
    for phase, rates in (("decode", decode), ("prefill", prefill)):
        for name, own in rates.items():
            ratios = [
                spread([a / b for a, b in zip(own, rates[other], strict=True)], 3)
                for other in (_BASELINE, _CEILING)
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
