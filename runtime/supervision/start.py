"""Opens a bundle that has workers, standby plans or sensors."""

import contextlib
from pathlib import Path

from ..executor.base import Executor
from ..format.manifest import Manifest
from ..links import REPLICA_PORTS, Links
from .replicas import Replicas, slots_of_each
from .supervisor import Health, Supervisor


def supervised(folder: Path, manifest: Manifest, slots: int, links: Links) -> Executor:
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
