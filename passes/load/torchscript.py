"""Opens what `torch.jit.save` wrote. Torch converts it to a graph; the original is the reference."""

import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._export.converter import TS2EPConverter

from qplan.data.inputs import Input, axes_of
from qplan.errors import QplanError, first_line
from qplan.passes.load.prepare import converted
from qplan.passes.ops import aten
from qplan.passes.quiet import quiet
from qplan.passes.tasks import Forward

_EXPORT = "give the module that it was made from, or save that with torch.export.save"


class _Converter(TS2EPConverter):
    """Stops short of exporting, which `trace` does with the sizes that the user declared."""

    graph_module: torch.fx.GraphModule

    def retrace_as_exported_program(self, gm: torch.fx.GraphModule, name_to_constant: object) -> Any:
        self.graph_module = gm
        return types.SimpleNamespace(state_dict={})


def open_script(path: Path, place: str, trust: bool) -> Any:
    if not trust:
        raise QplanError(
            f"{place}: it is TorchScript, a program that can run as it is opened;"
            f" add --trust if you trust whoever made it, or {_EXPORT}"
        )
    try:
        with quiet():
            script = torch.jit.load(path, map_location="cpu")
        arguments = script.forward.schema.arguments[1:]
    except Exception as error:
        raise QplanError(
            f"{place}: torch cannot read this TorchScript ({_gist(error)}); {_EXPORT}"
        ) from error
    if other := next((item for item in arguments if not isinstance(item.type, torch.TensorType)), None):
        raise QplanError(f"{place}: this TorchScript's `{other.name}` is not a plain tensor; {_EXPORT}")
    return script


def parameters(script: Any) -> list[str]:
    return [item.name for item in script.forward.schema.arguments[1:]]


def convert(script: Any, place: str, inputs: tuple[Input, ...], names: Sequence[str]) -> Forward:
    """The script as a task. `names` are the inputs', in the order of forward's parameters."""
    notes = converted(script.parameters())

    def positional(given: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(given[name] for name in names)

    sizes = {name: axis.at_most(1 + axis.step) for name, axis in axes_of(inputs).items()}
    examples = {x.name: torch.zeros(x.shape_at(sizes), dtype=getattr(torch, x.dtype)) for x in inputs}
    try:
        with quiet(), torch.no_grad():
            script.float()
            if getattr(script, "training", False):  # a frozen module has no mode
                script.eval()
            converter = _Converter(script, positional(examples))
            converter.convert()
    except Exception as error:
        raise QplanError(
            f"{place}: torch cannot convert this TorchScript ({_gist(error)}); {_EXPORT}"
        ) from error

    module = converter.graph_module
    for node, name in zip(module.graph.find_nodes(op="placeholder", sort=False), names, strict=True):
        node.name = node.target = name
    for node in module.graph.find_nodes(op="call_function", target=aten.scalar_tensor):
        node.target, node.args = aten.full, ((), *node.args)  # tracing makes a tensor of every size
    module.recompile()

    def eager(given: Mapping[str, torch.Tensor]) -> Any:
        with torch.jit.optimized_execution(False):
            return script(*positional(given))

    return Forward(place, module, eager, inputs, notes=notes)


def _gist(error: Exception) -> str:
    return first_line(error.__cause__ or error)
