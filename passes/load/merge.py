"""Merges LoRA adapters into a module's weights, with peft.

A lazy weight stays lazy: peft merges that one matrix each time that it is read.
"""

import copy
import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qplan.errors import QplanError, first_line
from qplan.passes.lazy import LazyWeight, as_stored, derived
from qplan.passes.load.adapter import MERGE_IT, Adapter
from qplan.passes.load.pretrained import check_memory
from qplan.passes.quiet import quiet

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, like PiSSA, rewrite the base
_OTHER_MODEL = "give the model that it was trained on"


def with_adapter(module: nn.Module, adapter: Adapter, free_bytes: float) -> nn.Module:
    """Refuses unless every weight of the adapter has found its place, and every place its weight."""
    import peft

    place = adapter.place
    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
    if unknown := sorted(key for key, item in adapter.settings.items() if item and key not in known):
        raise QplanError(
            f"{place}: peft {peft.__version__} does not know its setting `{unknown[0]}`,"
            " and would pass over it; upgrade peft, or delete the setting if it has no effect"
        )
    try:
        with quiet():
            config: Any = peft.LoraConfig(
                **{key: adapter.settings[key] for key in known & adapter.settings.keys()}
            )
            config.inference_mode = True
            rewritten = [
                weight
                for name, weight in module.named_parameters(remove_duplicate=False)
                if name in adapter.shapes or config.init_lora_weights not in _PLAIN_STARTS
            ]
            _read_in(module, rewritten, free_bytes, place)
            wrapped = peft.PeftModel(module, config)
            renamed = getattr(module, "_checkpoint_conversion_mapping", None)
            result = wrapped.load_adapter(
                str(adapter.folder), "default", torch_device="cpu", key_mapping=renamed
            )
    except QplanError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise QplanError(
            f"{place}: its adapter does not fit {type(module).__name__} ({cause}); {_OTHER_MODEL}"
        ) from error
    if unused := result.unexpected_keys:
        raise QplanError(
            f"{place}: {type(module).__name__} has no place for {len(unused)} of the adapter's weights,"
            f" such as {min(unused)}; {_OTHER_MODEL}"
        )
    if missing := result.missing_keys:
        raise QplanError(
            f"{place}: the adapter lacks {len(missing)} of the weights that its config gives"
            f" {type(module).__name__}, such as {min(missing)}; {_OTHER_MODEL}"
        )
    return merged(wrapped, place, free_bytes)


def is_lora_model(module: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel) and module.peft_type == "LORA"


def merged(wrapped: Any, place: str, free_bytes: float = math.inf) -> nn.Module:
    """The model inside a `PeftModel`, with the same outputs."""
    from peft.tuners.lora import layer as lora

    module = wrapped.get_base_model()
    try:
        with quiet(), torch.no_grad():
            layers = dict(_tuner_layers(module))
            for path, layer in layers.items():
                if layer.disable_adapters:
                    layer.unmerge()
                    module.set_submodule(path, layer.get_base_layer())
                elif type(layer) in (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d):
                    module.set_submodule(path, _replacement(layer))
            rest = [weight for _, layer in _tuner_layers(module) for weight in layer.parameters()]
            _read_in(module, rest, free_bytes, place)
            return wrapped.merge_and_unload().eval()
    except QplanError:
        raise
    except Exception as error:
        raise QplanError(
            f"{place}: peft cannot merge its adapter ({first_line(error)}); give a plain LoRA or DoRA one"
        ) from error


def _tuner_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer):
            yield prefix + name, child
        else:
            yield from _tuner_layers(child, f"{prefix}{name}.")


def _replacement(layer: Any) -> nn.Module:
    """Its base layer with weights of its own. A merge in place would change every layer tied to this one."""
    if not isinstance(layer.base_layer.weight, LazyWeight):
        return _merged_layer(layer)
    # A variant may prove not to merge, which must be found now, and a bias is no lazy weight.
    plain = not layer.lora_variant and not any(layer.lora_bias.values())
    result = _copied(layer.base_layer) if plain else _merged_layer(layer)
    weight = derived(layer.base_layer.weight, lambda: _merged_layer(layer).weight.data)
    result.weight = nn.Parameter(weight, False)
    return result


def _merged_layer(layer: Any) -> Any:
    """`layer` stays as it is, since several threads may read it."""
    twin = _copied(layer)
    twin.base_layer = base = _copied(layer.base_layer)
    twin.merged_adapters, twin._caches = list(layer.merged_adapters), {}
    for name, weight in list(base.named_parameters(recurse=False)):
        setattr(base, name, _in_memory(weight))
    with torch.no_grad():
        twin.merge()
    return base


def _copied(module: Any) -> Any:
    """It shares its parts with `module`, but setting one changes only the copy."""
    twin = copy.copy(module)
    vars(twin).update(_parameters=dict(module._parameters), _modules=dict(module._modules))
    return twin


def _in_memory(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(as_stored(weight).detach().to(torch.float32, copy=True), False)


def _read_in(module: nn.Module, weights: Iterable[Tensor], free_bytes: float, place: str) -> None:
    """Makes those of `weights` that are lazy ordinary, for peft to write to. Tied ones stay tied."""
    lazy = {weight.open: weight for weight in weights if isinstance(weight, LazyWeight)}
    check_memory(lazy.values(), free_bytes, place, f"on a larger machine, {MERGE_IT}")
    read = {opener: _in_memory(weight) for opener, weight in lazy.items()}
    for part in module.modules():
        for name, weight in part._parameters.items():
            if isinstance(weight, LazyWeight) and weight.open in read:
                part._parameters[name] = read[weight.open]
