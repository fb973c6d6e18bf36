"""Decode on two workers over encrypted loopback links, against the same model in one process.

The two take short turns, since a shared machine changes its speed within a second.
"""

import random
import time

from benchmarks.deployment.setting import GREEDY, compiled, keys_for, options, prompt, spread
from fleet import Fleet, loopback

from qplan.runtime import Bundle, Links

_TURN = 4  # timed tokens, after one that wakes the threads


def main() -> None:
    given = options(__doc__, rounds=80)
    whole, split = compiled(given, "whole", {}), compiled(given, "two", loopback("left", "right"))
    if given.prepare:
        return
    keys = keys_for(split)
    with Fleet(split, "--keys", keys), Bundle(split, links=Links(keys)) as workers:
        models = {"unsplit": Bundle(whole), "two workers": workers}
        batches, tokens = {}, 2 + given.rounds * (_TURN + 1)
        for name, model in models.items():
            batches[name] = model.batch(1)
            batches[name].add(model.answers(prompt(model, 128), max_new_tokens=tokens, **GREEDY))
            batches[name].step()
        times: dict[str, list[float]] = {name: [] for name in models}
        for number in range(given.rounds):
            for name in random.Random(number).sample(list(models), 2):
                batches[name].step()
                start = time.perf_counter()
                for _ in range(_TURN):
                    batches[name].step()
                times[name].append(1e3 * (time.perf_counter() - start) / _TURN)
        if not all(batches.values()):
            raise SystemExit("the answers filled the context before the last turn; give fewer --rounds")
    for name, own in times.items():
        print(f"{name}: {spread(own)} ms a token")
    print(f"speed ratio (target 0.95): {spread([a / b for a, b in zip(*times.values(), strict=True)], 3)}")


if __name__ == "__main__":
    main()
