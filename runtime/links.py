"""How a runner reaches its workers, and how long it waits for them."""

import math
from dataclasses import dataclass
from pathlib import Path

from .errors import BundleError, require


@dataclass(frozen=True)
class Links:
    keys: Path | None = None  # the folder from `run.py keygen`; only loopback does without
    heartbeat_s: float = 0.5  # a worker that misses three is lost
    deadline_s: float = 60.0  # for a worker that is alive to finish a pass
    wait_s: float = 5.0  # at the start, for workers that are not there yet
    ray: str | None = None  # the address of a Ray cluster, which then starts the workers
    replicas: int = 1  # of the whole pipeline; the k-th adds k times `REPLICA_PORTS` to every port

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("heartbeat", 0.01 <= self.heartbeat_s <= 3600, "from 0.01 to 3600 seconds"),
            ("deadline", 0 < self.deadline_s < math.inf, "above 0 seconds"),
            ("wait", 0 <= self.wait_s <= 86400, "from 0 to 86400 seconds"),
            ("number of replicas", 1 <= self.replicas <= 64, "from 1 to 64"),
        ):
            if not valid:
                raise BundleError(f"the {name} must be {wanted}")
        if self.keys is not None:
            object.__setattr__(self, "keys", Path(self.keys))


REPLICA_PORTS = 100
DIRECT_PORTS = 50  # added to a worker's port, for its direct links


def require_links() -> None:
    """Raises unless the packages that a runner and its workers talk through are installed."""
    require("zmq")
    require("nacl.bindings")
