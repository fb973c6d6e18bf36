"""The effective precisions of a program on a device: `qplan.data.precisions`, given the program's facts."""

import dataclasses

from torch.fx import Node

from qplan.data.formats import FORMATS, Precision
from qplan.data.inputs import Axis, Input, axes_of
from qplan.data.precisions import EffectivePrecisions, precisions_on, prefers_int8_cache, runs_every_expert
from qplan.data.target import Device, Workload
from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.rewrite import calls
from qplan.passes.exact_weights import exact_formats
from qplan.passes.file_weights import is_quantised_file, remark
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, scope, shape, value
from qplan.passes.quantise.matrices import find_matrices
from qplan.runtime.format.token_inputs import AHEAD


def effective_precisions(program: Program, device: Device, workload: Workload) -> EffectivePrecisions:
    """Raises if the device cannot take the program."""
    if program.encoder_input and (reason := _unfit_for_an_encoder(program.encoder_input, device, workload)):
        raise QplanError(f"{device.place}: {reason}")
    if device.static_shapes and program.tower and axes_of(program.tower.inputs):
        raise QplanError(
            f"{device.place}: its shapes are static, and this model's tower reads an image at its own size;"
            " use a device with dynamic shapes, or --text-only"
        )
    if device.static_shapes and not program.autoregressive and (axis := _not_a_batch(program)):
        raise not_static(device, axis)
    soft_cap = any(arguments(node)["softcap"] for node in calls(program, ops.cached_attention))
    effective = precisions_on(device, workload, soft_cap, is_convolutional(program))
    if effective.exact:
        effective = _with_exact_matrices(program, device, effective)
    if note := remark(program, find_matrices(program), workload) if is_quantised_file(program) else None:
        effective = dataclasses.replace(effective, notes=(*effective.notes, note))
    if calls(program, *ops.EXPERTS):
        effective = _with_experts(device, effective)
    if program.encoder_input or _looks_ahead(program):  # no ring or pages serve such attention
        effective = dataclasses.replace(effective, windows="whole")
    if _looks_ahead(program) and not device.capabilities.looks_ahead:
        return _with_plain_attention(device, effective, workload)
    if tries_int8_cache(program, device, workload):
        return _with_default_cache(program, device, effective)
    integer = FORMATS[effective.cache].integer
    if program.positions_in_keys and integer:
        raise QplanError(
            f"{device.place}: {program.positions_in_keys[0]} has ALiBi, so its keys hold their positions,"
            f" which an {effective.cache} cache would blur; set workload.cache to fp16"
        )
    return _beside_outliers(program, device, effective) if integer else effective


def tries_int8_cache(program: Program, device: Device, workload: Workload) -> bool:
    """Whether a compile measures an int8 cache for this device, and gives it that if little is lost."""
    suits = bool(calls(program, ops.cached_attention)) and not (
        program.positions_in_keys or program.encoder_input
    )
    suits = suits and (device.capabilities.looks_ahead or not _looks_ahead(program))
    return suits and prefers_int8_cache(device, workload)


def cache_of(node: Node, effective: EffectivePrecisions) -> Precision:
    """The precision of one attention's cache."""
    wide = node.meta.get("outliers") or arguments(node).get("key") in effective.wide_caches
    return "fp16" if FORMATS[effective.cache].integer and wide else effective.cache


def _looks_ahead(program: Program) -> bool:
    """Whether an image's tokens attend to later ones."""
    return program.autoregressive and any(spec.name == AHEAD for spec in program.inputs)


def _with_plain_attention(
    device: Device, effective: EffectivePrecisions, workload: Workload
) -> EffectivePrecisions:
    why = f"an image's tokens attend to each other, which takes plain operators on {device.backend}"
    if workload.cache and FORMATS[workload.cache].integer:
        raise QplanError(f"{device.place}: {why}, and those read no {workload.cache} cache; use fp16, or tvm")
    note = f"{device.name}: {why}; so it decodes more slowly than predicted, and than with --text-only"
    return dataclasses.replace(effective, notes=(*effective.notes, *[note] * (not device.static_shapes)))


def _with_default_cache(
    program: Program, device: Device, fallback: EffectivePrecisions
) -> EffectivePrecisions:
    """int8, unless a compile has found that it loses too much."""
    attentions = calls(program, ops.cached_attention)
    trial = attentions[0].meta.get("cache_trial")
    wide = tuple(arguments(node)["key"] for node in attentions if node.meta.get("wide"))
    effective = dataclasses.replace(fallback, cache="int8", wide_caches=wide)
    if trial is None:
        remark = "is int8, unless `qplan compile` measures that this loses too much; --cache fixes its type"
    elif len(wide) == len(attentions):
        effective, remark = fallback, f"is {fallback.cache}, as every block has outliers that int8 would blur"
    elif trial.passed:
        remark = f"is int8, which alone measured a KL divergence of {trial.kl:.2g}, within {trial.limit:.2g}"
        remark += f"; {len(wide)} of {len(attentions)} blocks have outliers, and keep fp16" * bool(wide)
    else:
        effective, remark = (
            fallback,
            (
                f"is {fallback.cache}, as int8 alone measured a KL divergence of {trial.kl:.2g}, over"
                f" {trial.limit:.2g}; --cache int8 takes it anyway"
            ),
        )
    return dataclasses.replace(effective, notes=(*effective.notes, f"{device.name}: the KV cache {remark}"))


def _with_experts(device: Device, effective: EffectivePrecisions) -> EffectivePrecisions:
    if cause := runs_every_expert(device):
        effective = dataclasses.replace(effective, every_expert=True)
        note = (
            f"every expert runs for every token, as {cause}, and the prediction is for that;"
            " the tvm and onnx back ends on a CPU run only the chosen ones"
        )
    else:
        effective = dataclasses.replace(effective, widens_experts=device.capabilities.widens_experts)
        if not effective.widens_experts or FORMATS[effective.weights].bits != 16:
            return effective
        note = (
            f"{device.backend_spec.title} widens the experts' {effective.weights} weights on loading, so only"
            " the files shrink; use int8, or the tvm back end"
        )
    return dataclasses.replace(effective, notes=(*effective.notes, f"{device.name}: {note}"))


def _with_exact_matrices(
    program: Program, device: Device, effective: EffectivePrecisions
) -> EffectivePrecisions:
    if not (formats := exact_formats(program)):
        return dataclasses.replace(effective, exact=False)
    note = (
        f"{device.name}: {len(formats)} of {len(find_matrices(program))} matrices are stored as"
        f" {' or '.join(sorted(set(formats.values())))}, which holds them exactly, and computed in fp32"
    )
    return dataclasses.replace(effective, notes=(*effective.notes, note))


def _beside_outliers(program: Program, device: Device, effective: EffectivePrecisions) -> EffectivePrecisions:
    """They are known only once a compile has read the weights."""
    wide = [scope(node) for node in calls(program, ops.cached_attention) if node.meta.get("outliers")]
    if not wide:
        return effective
    cause = f"the keys or values of {wide[0]}{f' and {len(wide) - 1} more' * bool(wide[1:])} have outliers"
    if not device.capabilities.mixes_caches:
        raise QplanError(
            f"{device.place}: {cause}, beside which an int8 cache loses the other channels;"
            " use an fp16 cache, or the tvm back end, which holds just those at fp16"
        )
    return dataclasses.replace(
        effective, notes=(*effective.notes, f"{device.name}: {cause}, so they are held at fp16")
    )


def _unfit_for_an_encoder(source: Input, device: Device, workload: Workload) -> str | None:
    if device.static_shapes and axes_of([source]):
        return f"its shapes are static, and the encoder reads {source}; use a device with dynamic shapes"
    if (cache := workload.cache) and FORMATS[cache].integer:
        return f"an encoder-decoder's attention is plain operators, which read no {cache} cache; use fp16"
    return None


def not_static(device: Device, axis: Axis) -> QplanError:
    return QplanError(
        f"{device.place}: its shapes are static, and {axis} is not a batch of independent items, which could"
        f" run one by one; padding would change the result, so give {axis.name} one size with --input"
    )


def _not_a_batch(program: Program) -> Axis | None:
    """Only an axis that leads the inputs can be one. Whether its items meet takes a run to tell."""
    axes = list(axes_of(program.inputs).values())
    inner = [dim for spec in program.inputs for dim in spec.shape[1:] if isinstance(dim, Axis)]
    if not axes or inner or axes[1:]:
        return next(iter([*inner, *axes[1:]]), None)
    batch = program.symbol(axes[0].name)
    for node in program.outputs:
        if [dim for dim in shape(node) if not isinstance(dim, int)] != [batch]:
            return axes[0]
    return None


def is_convolutional(program: Program) -> bool:
    """Whether convolutions hold most of the matrices' values."""
    balance = sum(
        value(weight).numel() * (1 if is_call(readers[0], aten.convolution.default) else -1)
        for weight, readers in find_matrices(program).items()
    )
    return balance > 0
