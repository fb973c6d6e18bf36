"""Seeded faults on three hosts in namespaces, under eight requests; then memory over many requests.

The model is tiny, so that faults meet every step of a request. Needs root, iproute2 and nftables.
"""

import dataclasses
import sys

import chaos
import psutil
import zoo
from benchmarks.deployment.setting import compiled, keys_for, parser
from fleet import Fleet, Lab

from qplan.runtime import Bundle, Links

_HOSTS, _HEARTBEAT_S = ("one", "two", "three"), 0.25


def main() -> None:
    arguments = parser(__doc__, rounds=200)
    arguments.add_argument("--group", action="store_true", help="the hosts are a tensor-parallel group")
    arguments.add_argument("--requests", type=int, default=10_000)
    given = arguments.parse_args()
    given.model = given.work / "tiny-llama"
    zoo.decoder("llama").save_pretrained(given.model)
    lab = Lab("runner", *_HOSTS)
    hosts = {name: f"{lab.addresses[name]}:7101" for name in _HOSTS}
    name, joint = ("group-faults", "+") if given.group else ("faults", ",")
    folder = compiled(given, name, hosts, joint, survive_failures=1)
    whole = Bundle(compiled(given, "whole", {}))
    if given.prepare:
        return
    keys, prompts = keys_for(folder), [list(range(2, 3 + 5 * n)) for n in range(7)]
    expected = [
        whole.generate(p, max_new_tokens=4 + 3 * n, ignore_eos=True).ids for n, p in enumerate(prompts)
    ]

    def command(host: str) -> list[object]:
        return [*lab.on(host), sys.executable, folder / "run.py"]

    with lab, Fleet(folder, "--keys", keys, command=command) as fleet, lab.inside("runner"):
        for overlap in (1, 8):  # half of the faults each: one pass at a time, and several in flight
            with Bundle(folder, 8, Links(keys, _HEARTBEAT_S)) as model:
                model.manifest = dataclasses.replace(model.manifest, overlap=overlap, groups=min(overlap, 3))
                outcome = chaos.play(
                    model, fleet, prompts, expected, given.rounds // 2, overlap, lab, _HEARTBEAT_S
                )
                print(f"{overlap} in flight: {outcome}, {model.pipeline.switches} switches", flush=True)
        with Bundle(folder, 8, Links(keys)) as model:
            processes = {
                "runner": psutil.Process(),
                **{h: psutil.Process(w.pid) for h, w in fleet.workers.items()},
            }
            for done in range(1000, given.requests + 1, 1000):
                model.generate_batch([prompts[n % 7] for n in range(1000)], max_new_tokens=3)
                sizes = ", ".join(
                    f"{name} {each.memory_info().rss / 2**20:.1f}" for name, each in processes.items()
                )
                print(f"resident MiB after {done} requests: {sizes}", flush=True)


if __name__ == "__main__":
    main()
