"""Builds a transformers module: with lazy weights, with weights in memory, or with none."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from qplan.data.model_folder import ADAPTER_CONFIG
from qplan.data.units import format_bytes
from qplan.errors import QplanError
from qplan.passes.lazy import WriteError, dense
from qplan.passes.load.files import find_file, read_weights, weight_files

_AS_SAFETENSORS = (
    "give it as safetensors files of one of transformers' own classes, which are read a layer at a time"
)
_MOST_STACK_BYTES = 256 << 20  # a smaller one may be a buffer
Reader = Callable[[list[str]], dict[str, torch.Tensor]]  # from a checkpoint's files to its state dict
Report = Mapping[str, Any]  # transformers' missing_keys, mismatched_keys and unexpected_keys


def with_weights(
    kind: Any,
    config: Any,
    source: str,
    place: str,
    trust: bool,
    free_bytes: float,
    unpack: Reader | None = None,
) -> tuple[Any, Report]:
    """The checkpoint alone, without any adapter that lies beside it. `unpack` reads a quantised one."""
    read = unpack or read_weights
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # they are refused later, by name
    files = [] if getattr(config, "transformers_weights", None) else weight_files(source)
    if (loaded := _lazily(kind, files, read, options)) is None:
        hollow = without_weights(kind, config, trust)
        check_memory(hollow.parameters(), free_bytes, place, _AS_SAFETENSORS)
        if unpack or find_file(source, ADAPTER_CONFIG):  # given the folder, transformers would attach that
            state = {name: dense(weight) for name, weight in read(files).items()}
            loaded = type(hollow).from_pretrained(None, state_dict=state, **options)
        else:
            loaded = kind.from_pretrained(source, trust_remote_code=trust, **options)
    loaded[0].config.name_or_path = source  # where transformers looks for an MTP head
    return loaded


def _lazily(
    kind: Any, files: list[str], read: Reader, options: Mapping[str, Any]
) -> tuple[Any, Report] | None:
    """`from_pretrained`, leaving the matrices in their files. None for a model that must be read whole."""
    import transformers

    config = options["config"]
    if getattr(config, "auto_map", None) and not issubclass(kind, transformers.PreTrainedModel):
        return None  # its own code may do anything to its weights
    if type(config).extra_files or not files or not all(file.endswith(".safetensors") for file in files):
        return None
    if not issubclass(kind, transformers.PreTrainedModel):  # beside peft, an Auto class wants a folder
        hollow = without_weights(kind, config, False)
        kind, options = type(hollow), {**options, "config": hollow.config}
    try:
        return kind.from_pretrained(None, state_dict=read(files), **options)
    except WriteError:
        return None


def check_memory(weights: Iterable[torch.Tensor], free_bytes: float, place: str, cure: str) -> None:
    """Refuses, before they are read, weights that would not fit."""
    if (need := sum(weight.nbytes for weight in weights)) > free_bytes:
        raise QplanError(
            f"{place}: its weights must be read whole, which takes {format_bytes(need)}, and this machine has"
            f" {format_bytes(free_bytes)} free; {cure}"
        )


class _NoLargeStacks(torch.overrides.TorchFunctionMode):
    """Gives no memory to a large stack of matrices. One layer's experts can take tens of gigabytes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            hollow = func(*args, **{**(kwargs or {}), "device": "meta"})
            if hollow.ndim == 3 and hollow.nbytes > _MOST_STACK_BYTES:
                return hollow
        return func(*args, **(kwargs or {}))


def without_weights(kind: Any, config: Any, trust: bool) -> Any:
    """The model of that config, as `hollow_module` builds it."""
    build = getattr(kind, "_from_config", None) or functools.partial(
        kind.from_config, trust_remote_code=trust
    )
    return hollow_module(lambda: build(config, dtype=torch.float32), config)


def hollow_module(build: Callable[[], Any], config: Any) -> Any:
    """Every parameter is one number, broadcast.

    A matrix's number needs all the digits of the checkpoint's type, so it is planned at that type's size.
    Buffers are real, since the passes read rope's frequencies.
    """
    stored = config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32

    def hollow(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(hollow), _NoLargeStacks():
        module = build()
    stand_ins: dict[torch.Tensor, torch.nn.Parameter] = {}
    for path, parameter in list(module.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        number = torch.tensor(1 + torch.finfo(stored).eps * (parameter.ndim > 1), dtype=parameter.dtype)
        stand_in = torch.nn.Parameter(number.expand(parameter.shape), False)
        setattr(module.get_submodule(owner), name, stand_ins.setdefault(parameter, stand_in))
    return module
