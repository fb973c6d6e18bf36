"""The effective precisions on a device: those that its engine keeps in memory, and computes in.

They may be wider than the workload asks. Each rule here reads the back end's `Capabilities`.
"""

from dataclasses import dataclass

from qplan.data.backend import WindowStorage
from qplan.data.formats import CACHE_TYPES, FORMATS, FormatName, Precision, bits_of
from qplan.data.target import Device, Workload
from qplan.errors import QplanError

_WIDENS = "so it widens them on loading and only the files shrink"
_PLAIN_CACHES = ("fp32", "fp16")  # that the runtime holds around attention in plain operators


@dataclass(frozen=True)
class EffectivePrecisions:
    weights: FormatName
    cache: Precision
    notes: tuple[str, ...] = ()  # what the engine lacks, and the alternative
    arithmetic: Precision = "fp32"  # or fp16
    rotates: bool = False  # the weights that can be
    windows: WindowStorage = "whole"
    exact: bool = False  # of fp32 weights, the matrices that 16 bits hold exactly are stored so
    wide_caches: tuple[str, ...] = ()  # the keys of those that keep 16 bits beside a default int8 cache
    widens_floats: bool = False  # the matrices that a quantised file has as floats are held in fp32
    every_expert: bool = False  # of a mixture runs for every token, and not just the chosen ones
    widens_experts: bool = False  # their matrices of 16-bit floats are held in fp32


def precisions_on(
    device: Device, workload: Workload, soft_cap: bool = False, convolutions: bool = False
) -> EffectivePrecisions:
    """Raises if the workload states weights or a cache that the engine cannot hold.

    `soft_cap`: the model's attention has one. `convolutions`: they hold most of its weights.
    """
    arithmetic, arithmetic_lack = _arithmetic(device, workload)
    weights, weights_lack = _weights(device, workload, convolutions, arithmetic)
    cache, cache_lack = _cache(device, workload, soft_cap)
    notes = (f"{device.name}: {lack}" for lack in (weights_lack, cache_lack, arithmetic_lack) if lack)
    rotated = device.capabilities.rotates and FORMATS[weights].rotates
    exact = device.capabilities.keeps_16_bits and not (workload.format.lossy or workload.states_weights)
    windows = _windows(device, soft_cap)
    widens = workload.follows_file and arithmetic != "fp16" and "fp16" in device.capabilities.widens
    return EffectivePrecisions(
        weights, cache, tuple(notes), arithmetic, rotated, windows, exact, widens_floats=widens
    )


def prefers_int8_cache(device: Device, workload: Workload) -> bool:
    """Whether its default cache is int8, for a model that bears it.

    Only an engine that can keep some layers at 16 bits is given one unasked.
    """
    by_default = workload.format.integer and not workload.cache
    return by_default and device.capabilities.mixes_caches and not device.static_shapes


def runs_every_expert(device: Device) -> str | None:
    """Why it runs all the experts of a mixture for every token, if it does."""
    if device.static_shapes:
        return "its shapes are static"
    can, title = device.capabilities, device.backend_spec.title
    if not can.sparse_experts:
        return f"qplan cannot have {title} skip any on {device.runs_on}"
    if can.sparse_experts_only_on and device.family not in can.sparse_experts_only_on:
        return f"qplan cannot have {title} skip any on {device.family}"
    return None


def sums_halves(device: Device) -> bool:
    """Whether its matmuls with 16-bit weights may round their sums to fp16."""
    return (device.arch or device.family) in device.capabilities.half_sums_on


def computing_rate(device: Device, workload: Workload) -> float:
    """Its peak FLOP/s in the precision that its engine multiplies in."""
    stated = device.peak_flops[workload.format.rate]
    if device.kind == "cpu" or device.capabilities.integer_rate:
        return stated
    return min(stated, device.peak_flops.get(_arithmetic(device, workload)[0], stated))


def _arithmetic(device: Device, workload: Workload) -> tuple[Precision, str | None]:
    """A GPU computes in fp16 only beside quantised weights. An NPU has no choice."""
    offered, lossy = device.capabilities.arithmetic, workload.format.lossy
    if "fp16" not in offered:
        if device.on_cpu or "fp32" in device.peak_flops:
            return "fp32", None
        return "fp32", (
            f"{device.backend_spec.title} computes in fp32 there, and peak_flops has no such figure, so times"
            " are too short; state it"
        )
    if device.kind == "npu" or "fp32" not in offered:
        lack = "an NPU computes in fp16 anyway; --weights fp16 halves the files and loses no more"
        return "fp16", None if lossy else lack
    return "fp16" if lossy and not workload.integer_activations else "fp32", None


def _weights(
    device: Device, workload: Workload, convolutions: bool, arithmetic: Precision
) -> tuple[FormatName, str | None]:
    can, title, asked = device.capabilities, device.backend_spec.title, workload.weights
    if asked not in can.formats:
        raise QplanError(
            f"{device.place}: {title} takes no {asked} weights on {device.runs_on};"
            f" use {' or '.join(can.formats)}, or another back end"
        )
    if workload.bits and not can.rotates and (lack := _lack_of_bits(device, workload.bits)):
        raise QplanError(f"{device.place}: {lack}")
    if workload.integer_activations:
        if wrong := can.wrong_integer_activations.get(device.family):
            raise QplanError(f"{device.place}: {wrong}")
        if where := can.no_integer_convolution:
            return "fp32", f"{title} has no integer convolution for {where}, {_WIDENS}; use --weights fp16"
        return asked, None
    if not workload.format.lossy or asked == arithmetic:
        return asked, None
    if convolutions and can.widens_filters:
        return "fp32", (
            f"{title} has no convolution of fp32 inputs and {asked} weights, {_WIDENS};"
            " use --weights int8 with --activations int8"
        )
    if cure := can.widens.get(asked):
        return "fp32", f"{title} has no matmul of fp32 inputs and {asked} weights, {_WIDENS}; {cure}"
    if workload.bits and not can.rotates:
        return (
            asked,
            f"{title} has no 3, 5 or 6 bits on {device.runs_on}, so --bits mixes int4 and int8 there",
        )
    return asked, None


def _lack_of_bits(device: Device, bits: float) -> str | None:
    """Why an engine without lookup tables cannot reach that mean."""
    title, least = device.backend_spec.title, FORMATS["int4"].mean_bits
    if not {"int4", "int8"} <= set(device.capabilities.formats):
        return f"{title} cannot mix int4 and int8 weights on {device.runs_on}; drop --bits, or use tvm"
    if bits < least:
        return (
            f"{title}'s weights take at least {least:g} bits on {device.runs_on}, not {bits:g};"
            f" use --bits {least:g}, or the tvm back end on a CPU"
        )
    return None


def _windows(device: Device, soft_cap: bool) -> WindowStorage:
    can = device.capabilities
    if device.static_shapes:  # the runtime holds its cache, whatever the engine
        return "ring"
    elsewhere = can.windows_only_on and device.family not in can.windows_only_on
    return "whole" if elsewhere or (soft_cap and can.soft_cap_needs_fp32) else can.windows


def _cache(device: Device, workload: Workload, soft_cap: bool) -> tuple[Precision, str | None]:
    """A stated cache is held or refused. The default gives way to the next wider one that suits."""
    can, cache = device.capabilities, workload.cache_type
    if cache not in CACHE_TYPES:
        raise QplanError(f"{device.place}: no back end holds an {cache} cache; use int8 or fp16")
    held = [each for each in can.caches if each in _PLAIN_CACHES or not device.static_shapes]
    if not workload.cache:
        wide_enough = (each for each in held if bits_of(each) >= bits_of(cache))
        cache = min((each for each in wide_enough if each not in can.slow_caches), key=bits_of)
    elif cache not in held:
        plain = f"its attention is plain operators, which read no {cache} cache; use an {held[-1]} one"
        raise QplanError(f"{device.place}: {plain if device.static_shapes else can.other_caches or plain}")
    if soft_cap and cache != "fp32" and can.soft_cap_needs_fp32 and not device.static_shapes:
        if workload.cache:
            raise QplanError(f"{device.place}: {can.soft_cap_needs_fp32}")
        return "fp32", can.soft_cap_needs_fp32
    return cache, None
