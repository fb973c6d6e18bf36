"""Builds a transformers module: with lazy weights, with weights in memory, or with none."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch

from qplan.data.units import format_bytes
from qplan.errors import QplanError
from qplan.passes.lazy import WriteError
from qplan.passes.load.lazy_checkpoint import checkpoint_files, lazy_state_dict


def with_weights(kind: Any, config: Any, source: str, place: str, trust: bool) -> tuple[Any, tuple[str, ...]]:
    """The module, and notes."""
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # they are refused below, by name
    if (loaded := _lazily(kind, source, options)) is None:
        _check_memory(without_weights(kind, config, trust), place)
        loaded = kind.from_pretrained(source, trust_remote_code=trust, **options)
    module, report = loaded
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise QplanError(
            f"{place}: {name} is {list(stored)} in the checkpoint, and config.json makes it {list(wanted)};"
            " give the config that was saved with these weights"
        )
    if missing := sorted(report["missing_keys"]):
        raise QplanError(
            f"{place}: the checkpoint lacks {len(missing)} of {type(module).__name__}'s weights,"
            f" such as {missing[0]},"
            " which would be left random; correct `architectures` or the sizes in its config.json"
        )
    if unused := sorted(report["unexpected_keys"]):  # often a head that only training needed
        return module, (
            f"{type(module).__name__} has no use for {len(unused)} of the checkpoint's weights,"
            f" such as {unused[0]}",
        )
    return module, ()


def _lazily(kind: Any, source: str, options: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """`from_pretrained`, leaving the matrices in their files. None for a model that must be read whole."""
    import transformers

    config = options["config"]
    if getattr(config, "auto_map", None) and not issubclass(kind, transformers.PreTrainedModel):
        return None  # its own code may do anything to its weights
    if getattr(config, "transformers_weights", None) or type(config).extra_files:
        return None
    if not (files := checkpoint_files(lambda name: find_file(source, name))):
        return None
    try:
        module, report = kind.from_pretrained(None, state_dict=lazy_state_dict(files), **options)
    except WriteError:
        return None
    if module.can_generate():
        module.generation_config = _generation_config(source)
    return module, report


def _generation_config(source: str) -> Any:
    from transformers import GenerationConfig

    if (file := find_file(source, "generation_config.json")) is None:
        return GenerationConfig.from_pretrained(
            source, config_file_name="config.json", _from_model_config=True
        )
    try:
        return GenerationConfig.from_pretrained(source)
    except OSError as error:  # to pass over it, as transformers does, could lose the end-of-sequence token
        raise QplanError(f"{file}: it is not valid JSON; correct it, or delete it") from error


def _check_memory(hollow: torch.nn.Module, place: str) -> None:
    need = sum(parameter.nbytes for parameter in hollow.parameters())
    if need > (free := psutil.virtual_memory().available + psutil.swap_memory().free):
        raise QplanError(
            f"{place}: its weights must be read whole, which takes {format_bytes(need)}, and this machine has"
            f" {format_bytes(free)} free; give it as safetensors files of one of transformers' own classes,"
            " which are read a layer at a time"
        )


def without_weights(kind: Any, config: Any, trust: bool) -> Any:
    """Every parameter is one number, broadcast.

    Buffers are real, since the passes read rope's frequencies.
    """

    def hollow(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(hollow):
        build = getattr(kind, "_from_config", None) or (
            lambda c, **k: kind.from_config(c, trust_remote_code=trust, **k)
        )
        module = build(config, dtype=torch.float32)
    stand_ins: dict[torch.Tensor, torch.nn.Parameter] = {}
    for path, parameter in list(module.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        stand_in = torch.nn.Parameter(torch.ones((), dtype=parameter.dtype).expand(parameter.shape), False)
        setattr(module.get_submodule(owner), name, stand_ins.setdefault(parameter, stand_in))
    return module


def find_file(source: str, name: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)
