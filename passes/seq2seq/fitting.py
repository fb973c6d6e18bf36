"""Fits an encoder-decoder and a target to each other, or refuses what such a model cannot do."""

from dataclasses import replace

from qplan.data.inputs import Axis
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.passes.context import fit_context
from qplan.passes.model import Model

# Attention over the source grows with its square, and these models were trained on short ones.
_DEFAULT_CONTEXT = 1024


def fit(model: Model, target: Target) -> tuple[Model, Target]:
    """`max_context` bounds a text source and the answer, each by itself."""
    assert model.decoder and model.encoder
    _refuse(model, target)
    (source,), workload, notes = model.inputs, target.workload, target.notes
    if not model.encoder.reads_text:
        if "workload.prompt_tokens" in target.places:
            notes += (f"workload.prompt_tokens: not used, as the encoder reads {source}",)
        workload = replace(workload, prompt_tokens=1)
    if workload.max_context is None:
        context = max(_DEFAULT_CONTEXT, workload.prompt_tokens + workload.new_tokens)
        if context < (model.decoder.max_positions or context + 1):
            workload = replace(workload, max_context=context)
    sensed = [name for name, device in target.devices.items() if device.sensor]
    notes += tuple(
        f"devices.{name}.sensor: not read, as an encoder-decoder cannot change plans" for name in sensed
    )
    devices = {name: replace(device, sensor=None) for name, device in target.devices.items()}
    target = fit_context(model, replace(target, devices=devices, workload=workload, notes=notes))
    if model.encoder.reads_text:
        context, length = target.workload.max_context or 0, source.shape[1]
        assert isinstance(length, Axis)
        longest = min(context, length.high)
        fitted = replace(length, high=longest, typical=min(longest, target.workload.prompt_tokens))
        model = replace(model, inputs=(replace(source, shape=(1, fitted)),))
    return model, target


def _refuse(model: Model, target: Target) -> None:
    what = f"{model.place} is an encoder-decoder"
    if target.overlapped:
        key = "workload.concurrency" if target.workload.concurrency > 1 else "objective"
        raise QplanError(
            f"{target.place(key)}: {what}, whose requests take turns and do not overlap;"
            " set concurrency to 1, and choose an objective other than throughput"
        )
    if target.survive_failures:
        raise QplanError(f"{target.place('survive_failures')}: {what}, which gets no standby plans; set 0")
