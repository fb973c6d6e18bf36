"""Opens a model, whatever its format. Formats are told apart by content, not by name."""

import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from qplan.data.inputs import Input, axes_of
from qplan.data.request import Source, expanded
from qplan.errors import QplanError, first_line
from qplan.passes.inputs.texts import OPTIONAL_INPUTS
from qplan.passes.load import (
    checkpoint,
    encoder_decoder,
    exported,
    gguf_file,
    hugging_face,
    live,
    merge,
    script,
    torchscript,
    towers,
)
from qplan.passes.load.adapter import adapters_of
from qplan.passes.load.description import describe
from qplan.passes.load.formats import Format, recognise
from qplan.passes.load.handwritten import as_decoder
from qplan.passes.load.prepare import prepare
from qplan.passes.model import is_pretrained_model
from qplan.passes.quiet import quiet
from qplan.passes.tasks import Forward, Seq2Seq, Task
from qplan.runtime.inputs.texts import POOLING_MASK, SEGMENTS

_NO_TOKENIZER = "only a Hugging Face folder brings a tokenizer, so this bundle takes token ids (--ids)"


def load(
    source: Source, text_length: int, weights: bool = True, seed: int = 0, free_bytes: float = math.inf
) -> Task:
    """Opens the model, in eval mode, in fp32 and on the CPU, as the task that it performs.

    `text_length` is a text encoder's typical length.
    Without `weights`, a Hugging Face model is built from its config alone, and can only be planned.
    `seed` fixes the weights that a model's own code leaves random. A Hugging Face model that must be read
    whole is refused if it needs more than `free_bytes` of memory.
    """
    with script.seeded(seed):
        return _load(source, text_length, weights, free_bytes)


def _load(source: Source, text_length: int, weights: bool, free_bytes: float) -> Task:
    if source.module is not None:
        return _load_live(source, text_length)
    name, path = source.name, expanded(source.name)
    if source.model_class and path.is_dir():
        path = checkpoint.weights_in(path, name)
    if source.model_class and not path.is_file():
        raise QplanError(
            f"{name}: --model-class needs a file of weights, and this is not a file; check the path"
        )
    if path.is_file() and not hugging_face.is_config(path):
        if (kind := recognise(path, name)) != "gguf":
            return _load_file(path, kind, source, text_length)
        return _with_inputs(gguf_file.load_gguf(path, source, text_length, weights, free_bytes), source)
    if script.is_reference(name):
        model = _describe(*prepare(script.build(name), name, saved=False), source, text_length)
    elif path.is_dir() or path.is_file() or source.on_hub:
        model = hugging_face.load_pretrained(source, text_length, weights, free_bytes)
    else:
        raise QplanError(
            f"{name}: no such file or folder; give a .pt, .pt2 or .gguf file, a Hugging Face folder or name,"
            " or FILE.py:CALLABLE"
        )
    return _with_inputs(model, source)


def _load_live(source: Source, text_length: int) -> Task:
    name = source.name
    if source.model_class:
        raise QplanError(f"{name}: model_class is for a file of weights, and this is a module; drop it")
    if live.is_program(source.module):
        with live.saved(source.module, name) as path:
            return _load_file(
                path, recognise(path, name), dataclasses.replace(source, trust=True), text_length
            )
    module, notes = prepare(live.copied(source.module, name), name, saved=False)
    return _with_inputs(_describe(module, notes, source, text_length), source)


def _load_file(path: Path, kind: Format, source: Source, text_length: int) -> Task:
    name, inputs = source.name, source.inputs
    if source.task and kind in ("exported", "torchscript"):
        raise QplanError(
            f"{name}: --task generate needs the module itself, and this is a traced program;"
            " give FILE.py:CALLABLE, or its state dict with --model-class"
        )
    if source.adapter is not None and kind in ("exported", "torchscript"):
        raise QplanError(
            f"{name}: --adapter needs the module itself, and this is a traced program;"
            " give the model that it was made from"
        )
    if kind == "exported":
        return exported.load_exported(path, name, inputs, source.trust)
    if kind == "torchscript":
        program = torchscript.open_script(path, name, source.trust)
        parameters, names = torchscript.parameters(program), [spec.name for spec in inputs]
        if len(parameters) == len(names) == 1:  # tracing may have renamed it
            parameters = names
        _check_names(name, dict.fromkeys(parameters, True), names)
        return torchscript.convert(program, name, inputs, parameters)
    module, notes = checkpoint.load_checkpoint(path, kind, name, source.model_class, source.trust)
    return _with_inputs(_describe(module, notes, source, text_length), source)


def _describe(module: torch.nn.Module, notes: tuple[str, ...], source: Source, text_length: int) -> Task:
    """The task of a module that is in memory, with its adapters merged."""
    name, path = source.name, expanded(source.name)
    if merge.is_lora_model(module):
        module, notes = merge.merged(module, name), (*notes, "its LoRA adapter is merged into the weights")
    for adapter in adapters_of(source, str(path) if source.model_class and path.is_dir() else None):
        module, notes = merge.with_adapter(module, adapter, math.inf), (*notes, adapter.note)
    if is_pretrained_model(module):
        model = describe(module, name, text_length)
        notes += (_NO_TOKENIZER,) if model.generates else ()
        return dataclasses.replace(model, notes=(*notes, *model.notes))
    return Forward(name, module, lambda inputs: module(**inputs), notes=notes)


def _with_inputs(model: Task, source: Source) -> Task:
    inputs = source.inputs
    if model.generates or not inputs:
        notes = towers.left_out(model.towers, model.place, source.text_only, model.generates)
        model = dataclasses.replace(model, notes=(*model.notes, *notes))
    if isinstance(model, Seq2Seq):
        return encoder_decoder.with_input(model, inputs)
    if not isinstance(model, Forward):
        if inputs:
            raise QplanError(f"{model.place}: a decoder takes token ids; drop --input and workload.inputs")
        return model
    if source.task:
        return as_decoder(model, inputs)
    inputs = _with_implied(model, inputs) or model.inputs
    if isinstance(model.module, torch.nn.Sequential) and len(inputs) == 1:
        # Its parameter is called `input`, which its user never wrote and few would guess.
        name = inputs[0].name
        typed = dataclasses.replace(model, inputs=inputs, eager=lambda given: model.module(given[name]))
        return _check_types(typed)
    parameters = {
        p.name: p.default is p.empty
        for p in inspect.signature(model.module.forward).parameters.values()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    _check_names(model.place, parameters, [spec.name for spec in inputs])
    return _check_types(dataclasses.replace(model, inputs=inputs)) if source.inputs else model


def _with_implied(model: Forward, inputs: tuple[Input, ...]) -> tuple[Input, ...]:
    """Adds those without which a text encoder would read a pair as one text, or pool its prompt."""
    stated = {spec.name: spec for spec in inputs}
    needs = {SEGMENTS: model.reads_pairs, POOLING_MASK: POOLING_MASK in [x.name for x in model.inputs]}
    return inputs + tuple(
        dataclasses.replace(stated["input_ids"], name=name, fill=OPTIONAL_INPUTS[name])
        for name, is_needed in needs.items()
        if is_needed and "input_ids" in stated and name not in stated
    )


def _check_types(model: Forward) -> Forward:
    """Raises if PyTorch refuses the stated types, since tracing would let integers into a matmul."""
    if all(spec.dtype == "float32" for spec in model.inputs):
        return model
    sizes = {name: axis.low for name, axis in axes_of(model.inputs).items()}
    try:
        with quiet(), torch.no_grad():
            model.eager(
                {x.name: torch.zeros(x.shape_at(sizes), dtype=getattr(torch, x.dtype)) for x in model.inputs}
            )
    except Exception as error:  # any other failure may be due to the zeros, and is left to tracing
        if isinstance(error, RuntimeError) and re.search(
            r"\bd?type\b|not implemented for", first_line(error)
        ):
            stated = ", ".join(f"{spec.name}={spec.dtype}" for spec in model.inputs)
            raise QplanError(
                f"{model.place}: PyTorch cannot run it on {stated} ({first_line(error)}); correct the type"
            ) from error
    return model


def _check_names(place: str, parameters: Mapping[str, bool], names: list[str]) -> None:
    """Raises unless `names` suit forward's `parameters`, which say whether each is required."""
    missing = [name for name, required in parameters.items() if required and name not in names]
    if missing or not names:
        wanted = [*missing, *parameters, "x"][0]
        raise QplanError(
            f"{place}: nothing says what forward's `{wanted}` looks like;"
            f" pass --input '{wanted}=float32[1,3,224,224]' with its own type and shape,"
            " or set workload.inputs"
        )
    if unknown := set(names) - parameters.keys():
        raise QplanError(
            f"{place}: forward has no parameter `{min(unknown)}`;"
            f" name each input after one of: {', '.join(parameters)}"
        )
