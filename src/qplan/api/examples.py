"""A caller's `inputs`, which may be example tensors, in the form that `--input` takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from qplan.errors import QplanError


class Example(Protocol):
    """A tensor or an array. It gives an input's type and shape, and the bundle is verified on its values."""

    @property
    def dtype(self) -> Any: ...

    @property
    def shape(self) -> Sequence[int]: ...


Inputs = str | Example | Sequence[str | Example] | Mapping[str, str | Example]


def as_texts(inputs: Inputs | None, parameters: Callable[[], Sequence[str]]) -> list[str]:
    """The inputs as `--input` takes them. `parameters` names the examples that come without names."""
    if isinstance(inputs, Mapping):
        return [f"{name}={item if isinstance(item, str) else _form(item)}" for name, item in inputs.items()]
    items = [] if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    forms = {index: _form(item) for index, item in enumerate(items) if not isinstance(item, str)}
    names = parameters() if forms else ()
    if forms and max(forms) >= len(names):
        known = f"forward takes only {', '.join(names)}" if names else "forward's parameters are not known"
        raise QplanError(f"inputs: {known}; give each example under its name, as in inputs={{'x': tensor}}")
    return [f"{names[i]}={forms[i]}" if i in forms else str(item) for i, item in enumerate(items)]


def as_arrays(inputs: Inputs | None, names: Sequence[str]) -> dict[str, Any]:
    """Copies of the examples that have values. `names` are those of the inputs, in their order."""
    items: Any = (
        inputs.values()
        if isinstance(inputs, Mapping)
        else inputs
        if isinstance(inputs, list | tuple)
        else [inputs]
    )
    arrays = {}
    for name, item in zip(names, items, strict=False):
        if isinstance(item, str):
            continue
        import numpy as np  # only now: an unchanged rebuild from the command line is quicker without

        if isinstance(item, np.ndarray):
            arrays[name] = item.copy()
        elif hasattr(item, "detach") and not item.is_meta:
            tensor = item.detach().cpu().to_dense()
            arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()
    return arrays


def _form(example: Any) -> str:
    if not (hasattr(example, "dtype") and hasattr(example, "shape")):
        raise QplanError(
            f"inputs: a {type(example).__name__} is no input;"
            " give a tensor, an array, or text such as 'x=float32[1,3,224,224]'"
        )
    dtype = str(example.dtype).removeprefix("torch.")
    # The model is converted to fp32, whatever it was trained in.
    return f"{'float32' if 'float' in dtype else dtype}[{','.join(map(str, example.shape))}]"
