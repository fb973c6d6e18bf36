"""Opens a bundle that has workers, standby plans or sensors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..links import REPLICA_PORTS, Links
from ..manifest import Manifest
from ..stepping.stepper import Stepper
from .replicas import Replicas, slots_of_each
from .supervisor import Health, Supervisor


def supervised(folder: Path, manifest: Manifest, slots: int, links: Links) -> Stepper:
    if links.replicas == 1:
        return Supervisor(folder, manifest, slots, links)
    held = slots_of_each(slots, links.replicas)
    with contextlib.ExitStack() as opened:
        copies = [
            opened.enter_context(
                contextlib.closing(Supervisor(folder, manifest, held, links, k * REPLICA_PORTS))
            )
            for k in range(links.replicas)
        ]
        stranded = [copy for copy in copies if copy.health()[0] is Health.STRANDED]
        for copy in stranded[len(copies) // 2 :]:  # the others have room for half
            copy.settle()
        opened.pop_all()
    return Replicas(manifest, slots, copies)


def each_plan(opened: Stepper) -> Iterator[tuple[str, Stepper]]:
    """Every plan of every replica, under a name for readers."""
    for number, copy in enumerate(opened.copies if isinstance(opened, Replicas) else [opened]):
        assert isinstance(copy, Supervisor)
        for name, pipeline in copy.each_plan():
            yield f"replica {number}, plan {name!r}" if copy is not opened else f"plan {name!r}", pipeline
