"""What a target may ask for that qplan can plan, but not emit. `compile` refuses it; `plan` notes it."""

from collections.abc import Iterator

from qplan.data.target import Device, Target
from qplan.errors import QplanError


def job_gaps(target: Target) -> Iterator[tuple[str, str]]:
    """Each gap's key in the target, and its cause and cure."""
    for key, precision in (("weights", target.workload.weights), ("cache", target.workload.cache)):
        if precision not in ("fp32", None):
            yield (
                f"workload.{key}",
                f"{precision} can be planned for, but bundles hold fp32 only; to compile, set fp32",
            )
    if target.survive_failures:
        yield "survive_failures", "qplan makes no standby plans; to compile, set 0"


def check_job(target: Target) -> None:
    for key, gap in job_gaps(target):
        raise QplanError(f"{target.place(key)}: {gap}")


def check_device(device: Device) -> None:
    if device.host is not None:
        raise QplanError(
            f"{device.place}: it is on the host {device.host}, and a bundle runs in one process;"
            " drop `host`, or use `qplan plan`"
        )
    if device.static_shapes:
        raise QplanError(
            f"{device.place}: qplan emits no static-shape stages; pin other devices with --split,"
            " or use `qplan plan`"
        )
