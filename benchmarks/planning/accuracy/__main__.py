"""Builds, measures and reports, a step at a time. Run nothing else during a step that times.

A name is a case, `reference`, or a kit such as kit.decoders.int8. Its bundles may go once it is measured.
"""

import argparse
from functools import partial
from pathlib import Path

_TIMED = ("quiet", "one-thread", "loaded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("build", *_TIMED, "memory", "quality", "report"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    work, names, step = given.work, given.names, given.step
    # Only these two steps import PyTorch, whose threads would disturb a timing.
    if step == "report":
        from benchmarks.planning.accuracy.report import report

        report(work)
    elif step == "build":
        from benchmarks.planning.accuracy.build import build

        for name in names:
            build(work, name)
    else:
        from benchmarks.planning.accuracy import measure

        if step in _TIMED and all(name.startswith("kit.") for name in names):
            measure.time_kits(work, names, step)
            return
        actions = {"memory": measure.peak_memory, "quality": measure.quality}
        for name in names:
            actions.get(step, partial(measure.time_plans, mode=step))(work, name)


if __name__ == "__main__":
    main()
