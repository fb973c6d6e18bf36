"""Finds causal attention in a decoder that spells it out, or that calls PyTorch's fused operator."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.caching.alibi import attend_with_slopes
from qplan.passes.canonical.caching.masks import HIDDEN, Mask, MaskError, read_masks
from qplan.passes.canonical.rewrite import Rewrite, calls, is_view
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, descendants, is_call, is_constant, shape, value
from qplan.passes.refusals import NO_CACHE

_MATMULS = (aten.matmul.default, aten.bmm.default)
_SOFTMAX = (aten.softmax.int, aten._softmax.default)
_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}


@dataclass(frozen=True)
class _Scores:
    """`cap * tanh(scale * q·k)`, or `scale * q·k` where there is no cap, and then the masks."""

    scale: float = 1.0
    cap: float | None = None
    masks: tuple[Mask, ...] = ()

    def times(self, factor: float) -> "_Scores":
        masks = tuple(replace(mask, factor=mask.factor * factor) for mask in self.masks)
        if self.cap is None:
            return _Scores(self.scale * factor, None, masks)
        return _Scores(self.scale, self.cap * factor, masks)


def recognise_causal(program: Program) -> None:
    """Attention whose keys are not the tokens is left, for `state.refuse_other_state` to judge."""
    if not program.autoregressive:
        return
    tokens, data = program.symbol("tokens"), descendants(program.placeholder("ids"))
    pattern_of = functools.cache(functools.partial(read_masks, program))  # layers mostly share their masks

    def finish(node: Node, q: Any, k: Any, v: Any, scores: _Scores, groups: list[int | None]) -> None:
        if any(mask.source in data for mask in scores.masks):
            raise _refusal(program, node, "has a mask that depends on the tokens, such as one for padding")
        if groups[0] is None or groups[0] != groups[1] or shape(k)[-1] != shape(v)[-1]:
            raise _refusal(program, node, "has keys and values of different shapes")
        try:
            seen = pattern_of(scores.masks)
        except MaskError as error:
            raise _refusal(program, node, *error.args) from error
        new = Rewrite(program, node)
        parts = [new.reshape(x, (1, math.prod(shape(x)[:-2]), *value(x).shape[-2:])) for x in (q, k, v)]
        if not seen.slopes:
            y = new.call(
                ops.causal_attention, *parts, scores.scale * (scores.cap or 1), seen.window, scores.cap
            )
        elif scores.cap is None:
            y = attend_with_slopes(program, new, parts, scores.scale, seen.window, seen.slopes)
        else:
            raise _refusal(program, node, "adds ALiBi's bias after a soft cap")
        new.finish(new.reshape(new.call(aten.permute.default, y, [0, 2, 1, 3]), value(node).shape))

    for node in calls(program, aten.scaled_dot_product_attention.default):
        q, k, v, mask, _, causal, scale, grouped = arguments(node).values()
        if shape(q)[-2] == shape(k)[-2] == tokens and isinstance(scale, float | None):
            masks = [Mask(None)] if causal else []
            masks += [] if mask is None else [Mask(mask, shape(q)[:-2])]
            scores = _Scores(shape(q)[-1] ** -0.5 if scale is None else scale, None, tuple(masks))
            groups = [math.prod(shape(x)[:-2]) if grouped else _kv_heads(q, x) for x in (k, v)]
            finish(node, q, k, v, scores, groups)

    for node in calls(program, *_MATMULS):
        weights: Any
        weights, v = node.args
        softmax = _behind_views(weights)
        if not is_call(softmax, *_SOFTMAX) or {shape(weights)[-2:], shape(softmax)[-2:]} != {
            (tokens, tokens)
        }:
            continue
        if softmax.args[1] not in (-1, len(shape(softmax)) - 1):
            raise _refusal(program, softmax, "normalises over queries, not keys")
        product, scores = _read_scores(program, softmax.args[0], data)
        q, turned = product.args
        order = [*range(len(shape(turned)))]
        k = Rewrite(program, node).call(aten.permute.default, turned, [*order[:-2], order[-1], order[-2]])
        finish(node, q, k, v, scores, [_kv_heads(q, k), _kv_heads(weights, v)])


def _read_scores(program: Program, node: Any, data: set[Node]) -> tuple[Any, _Scores]:
    """The product of queries and keys that `node` comes from, and what is done to it on the way."""
    node, tokens = _behind_views(node), program.symbol("tokens")
    square = [x for x in node.all_input_nodes if x in data and value(x).is_floating_point()]
    if (
        is_call(node, *_MATMULS)
        and shape(node)[-2:] == (tokens, tokens)
        and shape(node.args[0])[-1] != tokens
    ):
        return node, _Scores()
    unknown = "changes attention's scores by more than a scale, a soft cap and a mask"
    if len(square) != 1 or shape(node) != shape(square[0]) or shape(node)[-2:] != (tokens, tokens):
        raise _refusal(program, node, unknown)
    product, scores = _read_scores(program, square[0], data)
    others = [argument for argument in node.args if argument is not square[0]]
    number = _number(program, others[-1]) if others else None
    first, heads = node.args[0] is square[0], shape(node)[:-2]
    if node.target in _SCALINGS and number and number > 0 and (first or _SCALINGS[node.target] == 1):
        return product, scores.times(number ** _SCALINGS[node.target])
    if is_call(node, aten.tanh.default) and scores.cap is None and not scores.masks:
        return product, replace(scores, cap=1.0)
    if is_call(node, aten.add.Tensor) and isinstance(others[0], Node) and arguments(node)["alpha"] == 1:
        return product, replace(scores, masks=(*scores.masks, Mask(others[0], heads)))
    if number is not None and number <= HIDDEN:
        if is_call(node, aten.maximum.default) and number <= -1e30:  # it only keeps a masked score finite
            return product, scores
        if is_call(node, aten.masked_fill.Scalar, aten.where.self):
            keeps = is_call(node, aten.where.self) and node.args[1] is square[0]
            return product, replace(scores, masks=(*scores.masks, Mask(others[0], heads, keeps, number)))
    raise _refusal(program, node, unknown)


def _number(program: Program, item: Any) -> float | None:
    if is_call(item, aten.full.default):  # whatever its shape
        item = item.args[1]
    if is_constant(item) and value(item).numel() == 1:
        item = program.evaluate(item).item()
    return float(item) if isinstance(item, int | float) else None


def _behind_views(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def _kv_heads(q: Node, k: Any) -> int | None:
    """None unless broadcasting gives each of k's heads to a run of neighbouring heads of q."""
    heads, own = shape(q)[:-2], shape(k)[:-2]
    if len(own) > len(heads):
        return None
    own = (1,) * (len(heads) - len(own)) + own
    fits = any(own == heads[:count] + (1,) * (len(heads) - count) for count in range(len(heads) + 1))
    return math.prod(own) if fits else None


def _refusal(program: Program, node: Node, feature: str, cure: str = NO_CACHE) -> QplanError:
    return QplanError(f"{program.where(node)} {feature}; {cure}")
