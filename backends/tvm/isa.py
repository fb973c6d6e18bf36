"""The instruction sets that kernels are built for, and the register tile that suits each."""

import platform
from dataclasses import dataclass, replace
from typing import Literal, Self

from qplan.data.target import Device
from qplan.errors import QplanError
from qplan.system import cpu

# The best instructions for integer products: see kernels/dots.py.
Integers = Literal["vnni", "avx2", "sse2", "i8mm", "dotprod", "portable"]


@dataclass(frozen=True)
class Isa:
    name: str  # as a device's `arch` gives it
    machine: str  # as `uname -m` prints it
    cpu: str  # as LLVM names it
    flags: tuple[str, ...]  # as /proc/cpuinfo names them; the engine checks them before loading
    lanes: int  # float32 elements in a vector
    tile_rows: int
    tile_vectors: int  # rows × vectors accumulators, the weights and a broadcast must fit the registers
    integers: Integers
    extras: tuple[str, ...] = ()  # LLVM's features beyond `cpu`
    emulated: bool = False
    amx: bool = False  # for many rows by rotated or fp16 weights: see kernels/amx.py
    # Of integer weights: see packing.py. Intel's servers want four. But one instruction reads them in turn,
    # and with over two, AMD's stride prefetcher sees a pattern in that and wastes bandwidth on it.
    streams: int = 2

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.lanes * self.tile_vectors

    @property
    def tiles(self) -> bool:
        """Whether kernels use AMX. A twin's get the same sums from vectors."""
        return self.amx and not self.emulated

    @property
    def halves(self) -> bool:
        """Whether 16-bit weights are multiplied in float16: see kernels/halves.py."""
        return self.integers in ("dotprod", "i8mm")

    @property
    def widens_halves(self) -> bool:
        """Whether an instruction turns float16 into float32."""
        return self.machine != "x86_64" or "f16c" in self.flags

    @property
    def target(self) -> dict[str, object]:
        triple = f"{self.machine}-linux-gnu"
        return {"kind": "llvm", "mtriple": triple, "mcpu": self.cpu, "mattr": [f"+{x}" for x in self.extras]}

    @property
    def runs_here(self) -> bool:
        return self.machine == platform.machine() and cpu.flags() >= set(self.flags)

    def without_amx(self) -> "Isa":
        """For a stage with no use for it, which then runs on more machines."""
        return replace(_V4_VNNI, streams=self.streams) if self.amx else self

    def with_shuffle(self) -> Self:
        """For a stage with lookup tables. Only x86's lowest level lacks a byte shuffle."""
        lacks = self.machine == "x86_64" and not self.flags
        return replace(self, flags=("ssse3",), extras=("ssse3",)) if lacks else self

    def emulated_on(self, host: Self) -> Self:
        """The same tiles, layouts and arithmetic, in instructions that `host` has."""
        return replace(
            self, machine=host.machine, cpu=host.cpu, flags=host.flags, extras=host.extras, emulated=True
        )


_V3 = ("avx2", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_WHOLE = "fast-dpwssd"  # or LLVM splits that instruction in two
_V4_VNNI = Isa(
    "x86-64-v4-vnni", "x86_64", "x86-64-v4", (*_V4, "avx512_vnni"), 16, 8, 2, "vnni", ("avx512vnni", _WHOLE)
)
# Every core that has the dot product has fp16 arithmetic too.
_DOTPROD = Isa(
    "aarch64-v8.2-dotprod",
    "aarch64",
    "generic",
    ("asimddp", "asimdhp"),
    4,
    6,
    4,
    "dotprod",
    ("v8.2a", "dotprod", "fullfp16"),
)
# Levels, not processor models, so that a bundle runs on every machine of its level. Best first.
ISAS = (
    replace(
        _V4_VNNI,
        name="x86-64-v4-amx",
        flags=(*_V4_VNNI.flags, "amx_int8", "amx_tile", "avx512vbmi"),
        extras=(*_V4_VNNI.extras, "amx-int8", "amx-tile", "avx512vbmi"),
        amx=True,
        streams=4,
    ),
    _V4_VNNI,
    Isa("x86-64-v4", "x86_64", "x86-64-v4", _V4, 16, 8, 2, "avx2", streams=4),
    Isa("x86-64-v3-vnni", "x86_64", "x86-64-v3", (*_V3, "avx_vnni"), 8, 6, 2, "vnni", ("avxvnni", _WHOLE)),
    Isa("x86-64-v3", "x86_64", "x86-64-v3", _V3, 8, 6, 2, "avx2"),
    Isa("x86-64", "x86_64", "x86-64", (), 4, 4, 2, "sse2"),
    replace(
        _DOTPROD,
        name="aarch64-v8.2-i8mm",
        flags=(*_DOTPROD.flags, "i8mm"),
        integers="i8mm",
        extras=(*_DOTPROD.extras, "i8mm"),
    ),
    _DOTPROD,
    Isa("aarch64-v8", "aarch64", "generic", (), 4, 6, 4, "portable"),
)
# Nearly every x86 CPU has AVX2, though some Atoms lack it. Many Arm boards have no dot product.
_USUAL = {"x86_64": "x86-64-v3", "aarch64": "aarch64-v8"}


def host_isa() -> Isa | None:
    return next((isa for isa in ISAS if isa.runs_here), None)


def isa_for(device: Device) -> Isa:
    """The level that `arch` names. A bare architecture is this machine's best, or else its own lowest.

    This machine says nothing of a CPU of `any_level`, which gets its architecture's usual one.
    """
    arch = device.arch or platform.machine()
    levels = [isa for isa in ISAS if arch in (isa.name, isa.machine)]
    if not levels or host_isa() is None:
        raise QplanError(
            f"{device.place}: the tvm back end has no kernels for {platform.machine() if levels else arch};"
            f" set arch to one of {', '.join(isa.name for isa in ISAS)}, or choose onnx"
        )
    if device.any_level:
        return next(isa for isa in levels if isa.name == _USUAL[arch])
    return next((isa for isa in levels if isa.runs_here), levels[-1])


def builds_for(device: Device, tiled: bool = False, shuffles: bool = False) -> list[Isa]:
    """The device's library, and then its twins: one for older CPUs if its level is a guess, and one for this.

    `tiled`: the stage has a use for AMX. `shuffles`: some of its weights index a lookup table.
    """
    isa, host = isa_for(device) if tiled else isa_for(device).without_amx(), host_isa()
    assert host is not None
    lowest = [each for each in ISAS if each.machine == isa.machine][-1]
    builds = [isa, isa.emulated_on(lowest)] if device.any_level and isa != lowest else [isa]
    builds = builds if builds[-1].runs_here else [*builds, isa.emulated_on(host)]
    return [each.with_shuffle() for each in builds] if shuffles else builds
