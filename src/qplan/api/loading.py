"""`qplan.load`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qplan.api.options import File, path_or_none
from qplan.data.request import expanded

if TYPE_CHECKING:
    from qplan.runtime import Bundle


def load(
    bundle: File,
    *,
    slots: int | None = None,
    keys: File | None = None,
    heartbeat_s: float | None = None,
    deadline_s: float | None = None,
    wait_s: float | None = None,
    ray: str | None = None,
    replicas: int | None = None,
) -> Bundle:
    """Opens a bundle with this qplan's runner, rather than the copy inside it. It imports no torch.

    `slots` is how many sequences it holds at once. The other options concern workers, as `run.py`'s do.
    Raises `BundleError`, as the bundle's methods do.
    """
    from qplan.runtime import Bundle, BundleError, Links
    from qplan.runtime.format.manifest import FILE

    if not ((folder := expanded(bundle)) / FILE).is_file():
        raise BundleError(f"{bundle}: it has no {FILE}; name a folder that `qplan compile` wrote")
    times = {"heartbeat_s": heartbeat_s, "deadline_s": deadline_s, "wait_s": wait_s}
    links: dict = {"keys": path_or_none(keys), **times, "ray": ray, "replicas": replicas}
    return Bundle(folder, slots, Links(**{key: value for key, value in links.items() if value is not None}))
