"""Writes a product of complex numbers, as rope is often spelt, in real ones. No engine has the type."""

from typing import Any

import torch

from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape, value

REWRITTEN = {aten.view_as_complex.default, aten.view_as_real.default}


def expand_complex_products(program: Program) -> None:
    for node in calls(program, aten.view_as_real.default):
        new = Rewrite(program, node)
        if not is_constant(node) and (parts := _parts(new, node.args[0])):
            new.replace(aten.cat.default, [new.reshape(part, (*value(part).shape, 1)) for part in parts], -1)


def _parts(new: Rewrite, node: Any) -> list[Any] | None:
    """Its real and imaginary parts, if it is made of products and views of pairs, angles and constants."""
    if not isinstance(node, torch.fx.Node) or not value(node).is_complex():
        return None
    if is_constant(node) or is_call(node, aten.view_as_complex.default):
        pairs = new.call(aten.view_as_real.default, node) if is_constant(node) else node.args[0]
        halves = (new.call(aten.slice.Tensor, pairs, len(shape(node)), index, index + 1) for index in (0, 1))
        return [new.reshape(half, value(node).shape) for half in halves]
    if is_call(node, aten.polar.default):
        size, angle = node.args
        return [
            new.call(aten.mul.Tensor, size, new.call(f, angle)) for f in (aten.cos.default, aten.sin.default)
        ]
    if is_call(node, aten.mul.Tensor) and isinstance(node.args[1], int | float):
        parts = _parts(new, node.args[0])
        return parts and [new.call(aten.mul.Tensor, part, node.args[1]) for part in parts]
    if is_call(node, aten.reshape.default, aten.permute.default, aten.slice.Tensor):
        source, *rest = arguments(node).values()
        parts = _parts(new, source)
        return parts and [new.call(node.target, part, *rest) for part in parts]
    if (
        is_call(node, aten.mul.Tensor)
        and (x := _parts(new, node.args[0]))
        and (y := _parts(new, node.args[1]))
    ):
        ac, ad, bc, bd = (new.call(aten.mul.Tensor, left, right) for left in x for right in y)
        return [new.call(aten.sub.Tensor, ac, bd), new.call(aten.add.Tensor, ad, bc)]
    return None
