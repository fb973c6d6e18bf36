"""What a device's engine holds of a program: `qplan.data.precisions`, with the facts that it needs."""

from qplan.data.precisions import Held, held
from qplan.data.target import Device, Workload
from qplan.passes import ops
from qplan.passes.canonical.rewrite import calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, value
from qplan.passes.quantise.matrices import find_matrices


def held_on(program: Program, device: Device, workload: Workload) -> Held:
    soft_cap = any(arguments(node)["softcap"] for node in calls(program, ops.cached_attention))
    return held(device, workload, soft_cap, is_convolutional(program))


def is_convolutional(program: Program) -> bool:
    """Whether convolutions hold most of the matrices' values."""
    balance = sum(
        value(weight).numel() * (1 if is_call(readers[0], aten.convolution.default) else -1)
        for weight, readers in find_matrices(program).items()
    )
    return balance > 0
