"""Decode on two workers over encrypted loopback links, against the same model in one process.

Nothing is pinned, and each stage computes on every core.
"""

import contextlib

from benchmarks.deployment.pinned import Contestant, decode_rates
from benchmarks.deployment.setting import compiled, keys_for, options, spread
from fleet import Fleet, loopback

from qplan.runtime import Bundle, Links


def main() -> None:
    given = options(__doc__, rounds=40)
    whole, split = compiled(given, "whole", {}), compiled(given, "two", loopback("left", "right"))
    if given.prepare:
        return
    keys = keys_for(split)
    with Fleet(split, "--keys", keys), Bundle(split, links=Links(keys)) as workers:
        models = {"two workers": workers, "unsplit": Bundle(whole)}
        field = {name: Contestant(model, contextlib.nullcontext) for name, model in models.items()}
        rates = decode_rates(field, 128, given.rounds)
    for name, own in rates.items():
        print(f"{name}: {spread([1e3 / rate for rate in own])} ms a token")
    print(f"speed ratio (target 0.97): {spread([a / b for a, b in zip(*rates.values(), strict=True)], 3)}")


if __name__ == "__main__":
    main()
