"""Finds where NaN or an infinity may be, so that only the operators there pay for handling them.

What a matmul or a convolution gives is taken for finite: `non_finite` keeps such values out of those.
"""

import enum
import math
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from qplan.passes import ops
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, is_constant, operator_name, value

MATMULS = (aten.linear.default, aten.convolution.default, aten.matmul.default, aten.bmm.default)
ATTENTIONS = (ops.attention, aten.scaled_dot_product_attention.default)  # the mask is the fourth argument
HEAVY = (*MATMULS, *ATTENTIONS, ops.cached_attention, ops.recurrent, *ops.RECURRENT, *ops.EXPERTS)
# By name: the operators that give finite results for finite operands, short of an overflow.
_TOTAL = {
    *("reshape", "permute", "expand", "slice", "cat", "repeat", "flip", "roll", "unfold", "getitem", "full"),
    *("constant_pad_nd", "_to_copy", "index", "index_select", "gather", "embedding", "where", "masked_fill"),
    *("scatter", "scatter_add", "index_add", "index_put", "arange", "scalar_tensor", "conv_state"),
    *("add", "sub", "rsub", "mul", "neg", "abs", "sum", "mean", "cumsum", "var", "linalg_vector_norm"),
    *("relu", "leaky_relu", "prelu", "elu", "gelu", "silu", "softplus", "sigmoid", "tanh", "erf"),
    *("clamp", "hardtanh", "hardsigmoid", "hardswish", "maximum", "minimum", "amax", "amin", "max", "min"),
    *("topk", "sort", "softmax", "_softmax", "log_softmax", "_log_softmax", "layer_norm", "rms_norm"),
    *("floor", "ceil", "round", "sin", "cos", "grid_sampler_2d", "instance_norm", "checked"),
}
_WEIGHTED = (aten.linear.default, aten.convolution.default)
_WHOLE = ("reshape", "permute", "layer_norm", "rms_norm")  # a NaN anywhere in the operand is in the result
_FAMILIES = ("pool", "upsample")


class Hazard(enum.IntEnum):
    NONE = 0
    MASK = 1  # it comes of a -inf that the model writes
    ANY = 2


def hazards_of(program: Program) -> dict[Node, Hazard]:
    """How each node's floats may not be finite."""
    found = dict.fromkeys(program.graph.nodes, Hazard.NONE)
    for node in program.graph.nodes:
        if node.op != "output" and not is_call(node, *HEAVY) and holds_floats(node):
            found[node] = max([_own(program, node), *(found[operand] for operand in node.all_input_nodes)])
    return found


def _own(program: Program, node: Any) -> Hazard:
    numbers = [leaf for leaf in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, float)]
    if node.op == "get_attr" and (tensor := program.tensors[node.target]).ndim == 0 and not tensor.is_meta:
        numbers = [abs(tensor.item()) if tensor.is_complex() else tensor.item()]
    if node.op == "placeholder":
        return Hazard.NONE if _is_checked(node) and not node.meta.get("tested") else Hazard.ANY
    if _is_partial(node) or not all(number < math.inf for number in numbers):
        return Hazard.ANY
    return Hazard.MASK if -math.inf in numbers else Hazard.NONE


def _is_checked(node: Node) -> bool:
    """Whether all of it goes into a matmul, so that a residual stream which begins with it is finite too."""
    readers = (user for user in node.users if user.args[0] is node)
    return any(is_call(x, *_WEIGHTED) or (operator_name(x) in _WHOLE and _is_checked(x)) for x in readers)


def _is_partial(node: Any) -> bool:
    name = operator_name(node)
    if is_constant(node) or name in _TOTAL or any(family in name for family in _FAMILIES):
        return False
    if name == "pow":
        return node.args[1] not in (2, 3)
    return not is_kept_from_zero(node)


def is_kept_from_zero(node: Node) -> bool:
    """Whether it is a root or a division in a norm, with its epsilon, which fast paths should not pay for."""
    name = operator_name(node)
    return name in ("sqrt", "rsqrt", "div") and _is_safe(node.args[1 if name == "div" else 0])


def _is_safe(operand: Any) -> bool:
    """Whether it is a constant, or is kept from zero as a norm's variance is."""
    if not isinstance(operand, Node) or is_constant(operand):
        return not isinstance(operand, int | float) or operand != 0
    if operator_name(operand) in ("sqrt", "expand"):
        return _is_safe(operand.args[0])
    source: Any = operand.args[0] if operand.args else None
    spread = operator_name(operand) == "add" and _is_never_negative(source)
    return (spread or operator_name(operand) == "clamp") and _is_positive(operand.args[1])


def _is_never_negative(node: Any) -> bool:
    name = operator_name(node) if isinstance(node, Node) else ""
    if name in ("mean", "sum", "reshape", "expand"):
        return _is_never_negative(node.args[0])
    if name == "mul":
        return node.args[0] is node.args[1]
    return name in ("var", "abs", "linalg_vector_norm") or (name == "pow" and node.args[1] == 2)


def _is_positive(number: Any) -> bool:
    number = number.args[1] if is_call(number, aten.full.default) else number
    return isinstance(number, int | float) and number > 0


def holds_floats(node: Node) -> bool:
    results = [each for each in pytree.tree_leaves(value(node)) if isinstance(each, torch.Tensor)]
    return any(each.is_floating_point() or each.is_complex() for each in results)
