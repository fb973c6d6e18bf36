"""The instruction sets that kernels are built for, and the register tile that suits each."""

import platform
from dataclasses import dataclass

import tvm

from qplan.data.target import Device
from qplan.errors import QplanError


@dataclass(frozen=True)
class Isa:
    machine: str  # as `uname -m` prints it
    cpu: str  # as LLVM names it
    flags: tuple[str, ...]  # as LLVM and /proc/cpuinfo both name them; the engine checks them before loading
    lanes: int  # float32 elements in a vector
    tile_rows: int
    tile_vectors: int  # rows × vectors accumulators, the weights and a broadcast must fit the registers

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.lanes * self.tile_vectors


_AVX2 = ("avx2", "bmi2", "f16c", "fma", "movbe")
# Levels, not processor models, so that a bundle runs on every machine of its level. Best first.
ISAS = (
    Isa("x86_64", "x86-64-v4", (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"), 16, 8, 2),
    Isa("x86_64", "x86-64-v3", _AVX2, 8, 6, 2),
    Isa("x86_64", "x86-64", (), 4, 4, 2),
    Isa("aarch64", "generic", (), 4, 6, 4),
)


def isa_for(device: Device) -> Isa:
    """The level that the device's `arch` names, or else this machine's best."""
    host = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    features = tvm.target.codegen.llvm_get_cpu_features(host)
    usable = [isa for isa in ISAS if isa.machine == platform.machine() and features.issuperset(isa.flags)]
    for isa in usable:
        if device.arch in (None, isa.machine, isa.cpu):
            return isa
    names = ", ".join(isa.cpu for isa in usable) or "none"
    raise QplanError(
        f"{device.place}: this machine cannot run, and so cannot verify,"
        f" TVM code for {device.arch or platform.machine()}"
        f" (it can: {names}); compile on a machine like the device"
    )
