"""What a target may ask for that qplan can plan, but not emit. `compile` refuses it; `plan` notes it."""

from collections.abc import Iterator

from qplan.data.target import Device, Target
from qplan.errors import QplanError


def job_gaps(target: Target) -> Iterator[tuple[str, str]]:
    """Each gap's key in the target, and its cause and cure."""
    if target.workload.cache == "int4":
        yield "workload.cache", "no engine holds an int4 cache; to compile, set int8 or fp16"
    if target.survive_failures:
        yield "survive_failures", "qplan makes no standby plans; to compile, set 0"


def check_job(target: Target) -> None:
    for key, gap in job_gaps(target):
        raise QplanError(f"{target.place(key)}: {gap}")


def check_activations(target: Target, decoder: bool) -> None:
    if target.workload.activations == "fp32":
        return
    place = target.place("workload.activations")
    if decoder:
        raise QplanError(
            f"{place}: one range for a whole tensor does not suit a decoder, whose integer products round"
            " their inputs as they run; drop it"
        )
    if target.workload.weights != "int8":
        raise QplanError(f"{place}: integer activations need integer weights; add --weights int8")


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
