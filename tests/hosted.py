"""What the tests of workers share: an answer that a fault interrupts, and bundles placed anew."""

import contextlib
import json
import shutil
import socket

from qplan.runtime import Links, Sampling
from qplan.runtime.format.manifest import read_manifest
from qplan.runtime.links import DIRECT_PORTS

QUICK = Links(heartbeat_s=0.25)
PROMPT, OPTIONS = [5, 6, 7], {"max_new_tokens": 16, "ignore_eos": True, "sampling": Sampling(1.0, seed=1)}


def interrupted(model, fault):
    """The answer, with a fault after its third token."""
    (answer,), batch = model.answers(PROMPT, speculation=False, **OPTIONS), model.batch(1)
    batch.add([answer])
    while batch:
        batch.step()
        if len(answer.ids) == 3:
            fault()
    return answer.ids


def rehomed(bundle, folder, addresses, homes=None):
    """A copy whose hosts have these addresses. `homes` gives devices other hosts, or None for the runner."""
    record = json.loads((shutil.copytree(bundle, folder) / "manifest.json").read_text())
    record["deployment"]["hosts"] = addresses
    for device, host in (homes or {}).items():
        record["deployment"]["devices"][device]["host"] = host
    (folder / "manifest.json").write_text(json.dumps(record))
    return folder


@contextlib.contextmanager
def taken_direct_port(bundle, host):
    port = int(read_manifest(bundle).deployment.hosts[host].rpartition(":")[2]) + DIRECT_PORTS
    with socket.create_server(("127.0.0.1", port)):
        yield port
