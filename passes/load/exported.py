"""Opens what `torch.export.save` wrote. Without `--trust`, only if all in it is known to be safe."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from qplan.data.inputs import DTYPES, Axis, Input
from qplan.errors import QplanError, first_line
from qplan.passes.load.guards import check_guards
from qplan.passes.load.portable import on_cpu, to_fp32
from qplan.passes.load.safe_program import UnknownError, checked_copy
from qplan.passes.program import Dim, shape, value
from qplan.passes.quiet import quiet
from qplan.passes.tasks import Forward


def load_exported(path: Path, place: str, inputs: tuple[Input, ...], trust: bool) -> Forward:
    try:
        with quiet(), contextlib.nullcontext(path) if trust else checked_copy(path) as archive:
            with on_cpu(archive) as file:  # given a path, torch.export.load would go by its suffix
                program = torch.export.load(file)
            notes = to_fp32(program, place)
            module = program.module(check_guards=False)
    except UnknownError as error:
        raise QplanError(
            f"{place}: opening it could run code, since it holds what is not known to be safe"
            f" ({str(error)[:100]!r}); add --trust if you trust whoever made it"
        ) from error
    except QplanError:
        raise
    except Exception as error:
        raise QplanError(
            f"{place}: torch.export cannot read it ({first_line(error)});"
            f" export it again with torch {torch.__version__}"
        ) from error
    declared = _inputs(program, place, {spec.name: spec for spec in inputs})
    check_guards(program._guards_code, declared, place)
    # A retrace would write both into a function, and run it.
    program._guards_code, program._example_inputs = [], None

    def eager(given: Mapping[str, torch.Tensor]) -> Any:
        args, kwargs = pytree.tree_unflatten(
            [given[spec.name] for spec in declared], program.call_spec.in_spec
        )
        return module(*args, **kwargs)

    return Forward(place, program, eager, declared, notes=notes)


def _inputs(program: ExportedProgram, place: str, quantised_model: Mapping[str, Input]) -> tuple[Input, ...]:
    """The program's own inputs. `--input` can name a dynamic axis and narrow its range, and no more."""
    nodes = [
        n for n in program.graph.find_nodes(op="placeholder") if n.name in program.graph_signature.user_inputs
    ]
    dtypes = [str(getattr(value(node), "dtype", "")).removeprefix("torch.") for node in nodes]
    if len(nodes) != len(program.graph_signature.user_inputs) or not set(dtypes) <= set(DTYPES):
        raise QplanError(
            f"{place}: every input must be a tensor of {', '.join(DTYPES)}; export it again with such inputs"
        )
    if unknown := quantised_model.keys() - {node.name for node in nodes}:
        raise QplanError(
            f"{place}: it has no input `{min(unknown)}`; its inputs are {', '.join(n.name for n in nodes)}"
        )
    axes: dict[Dim, int | Axis] = {}
    for node, dtype in sorted(
        zip(nodes, dtypes, strict=True), key=lambda pair: pair[0].name not in quantised_model
    ):
        given = quantised_model.get(node.name)
        fits = given is None or (given.dtype == dtype and len(given.shape) == len(shape(node)))
        for index, dim in enumerate(shape(node)):
            wanted = given.shape[index] if given and fits else None
            if isinstance(dim, int):
                fits = fits and wanted in (None, dim)
            else:
                axes.setdefault(dim, _axis(program, place, f"{node.name}_{index}", dim, wanted, axes))
        if not fits:
            raise QplanError(
                f"{place}: it was exported for {node.name}={dtype}{list(shape(node))}, not {given};"
                " drop that input"
            )
    return tuple(
        Input(node.name, dtype, tuple(dim if isinstance(dim, int) else axes[dim] for dim in shape(node)))
        for node, dtype in zip(nodes, dtypes, strict=True)
    )


def _axis(
    program: ExportedProgram,
    place: str,
    name: str,
    dim: Any,
    wanted: int | Axis | None,
    known: Mapping[Dim, int | Axis],
) -> int | Axis:
    if dim in known:
        return known[dim]
    if not isinstance(dim, sympy.Symbol):
        raise QplanError(
            f"{place}: the size {name} is derived from another ({dim}); export it with plain or fixed sizes"
        )
    bounds = program.range_constraints[dim]
    low = 1 if bounds.lower <= 2 else int(bounds.lower)  # torch.export writes 2 for "any size"
    high = int(bounds.upper) if bounds.upper.is_Integer else None
    axis = Axis(name, wanted, wanted, wanted) if isinstance(wanted, int) else wanted
    if axis is None and high is None:
        raise QplanError(
            f"{place}: the size {name} has no upper bound; give its range with --input,"
            " as in [batch:1..8,...]"
        )
    if axis is not None and (axis.low < low or axis.high > (high or axis.high)):
        raise QplanError(
            f"{place}: {name} was exported for sizes {low}..{high or ''}, not {wanted}; narrow the range"
        )
    return axis or Axis(name, low, high or low, high or low)
