"""Recognises rotary embedding, and tabulates its angles for every position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from qplan.passes.canonical.caching.columns import Columns, columns_of
from qplan.passes.canonical.rewrite import Rewrite, either_order
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, arguments, is_call, shape


@dataclass(frozen=True)
class Turn:
    """How a head is turned: each of `firsts` with its partner in `seconds`, by the angles at those places."""

    cos: Node
    sin: Node
    firsts: tuple[int, ...]
    seconds: tuple[int, ...]
    tokens_first: bool = False  # it turns [1, tokens, heads, size]


def match_rope(node: Node) -> tuple[Node, Turn] | None:
    """The source of `source * cos + cat(-source[half:], source[:half]) * sin`, which is the engines' form."""
    for source, cos, halves, sin in _sums_of_products(node):
        if _is_half_turn(halves, source):
            size = int(shape(node)[-1])
            return source, Turn(cos, sin, tuple(range(size // 2)), tuple(range(size // 2, size)))
    return None


def match_rope_by_token(new: Rewrite, node: Any) -> tuple[Node, Turn] | None:
    """As `match_rope`, where the heads are turned before they are moved ahead of the tokens."""
    order = [0, 2, 1, 3]
    if is_call(node, aten.permute.default) and node.args[1] == order and (found := match_rope(node.args[0])):
        return new.call(aten.permute.default, found[0], order), replace(found[1], tokens_first=True)
    return None


def match_partial_rope(node: Node) -> tuple[Node, Turn] | None:
    """The source of `cat(rope(source[:n]), source[n:])`."""
    if not _joins_two(node):
        return None
    turned, rest = arguments(node)["tensors"]
    if not (found := match_rope(turned)) or not is_call(found[0], aten.slice.Tensor):
        return None
    source, count, kept = arguments(found[0])["self"], shape(turned)[-1], shape(rest)[-1]
    fits = _is_half(found[0], source, 0, count) and _is_half(rest, source, count, kept)
    return (source, found[1]) if fits and shape(source) == shape(node) and kept % 2 == 0 else None


def in_rope_order(new: Rewrite, node: Node, turn: Turn) -> Node:
    """The heads of a partial rope's source, with each turned place half a head from its partner."""
    turned, size = len(turn.firsts), int(shape(node)[-1])
    middle = turned + size // 2
    spans = (0, turned), (2 * turned, middle), (turned, 2 * turned), (middle, size)
    x = new.call(aten.permute.default, node, [0, 2, 1, 3])  # which undoes the model's own
    joined = new.call(aten.cat.default, [new.call(aten.slice.Tensor, x, 3, *span) for span in spans], 3)
    return new.call(aten.permute.default, joined, [0, 2, 1, 3])


def match_reordered_rope(program: Program, node: Node) -> tuple[Columns, Turn] | None:
    """Rope that pairs any places, or turns only a head's start. The columns come in the engines' order.

    A query's product with a key is the same in any order, and the places that stay pair up at no angle.
    """
    rest = None
    if _joins_two(node):
        node, rest = arguments(node)["tensors"]
    for straight, cos, turned, sin in _sums_of_products(node):
        own, partner = columns_of(program, straight), columns_of(program, turned)
        if not own or not partner or not (pairs := _pairs(own, partner)):
            continue
        kept = columns_of(program, rest) if rest else Columns(own.projection, own.numbers[:, :0])
        if kept and kept.projection is own.projection and kept.numbers.shape[1] % 2 == 0:
            halves = zip(pairs, kept.numbers.tensor_split(2, 1), strict=True)
            numbers = torch.cat([part for each, stays in halves for part in (own.numbers[:, each], stays)], 1)
            return Columns(own.projection, numbers), Turn(cos, sin, tuple(pairs[0]), tuple(pairs[1]))
    return None


def tabulate(program: Program, turn: Turn, head_size: int) -> list[torch.Tensor] | None:
    """Cosines and sines as [max_context, head_size / 2], if a token's follow from its position alone."""
    tables = []
    for angles, unturned in ((turn.cos, 1.0), (turn.sin, 0.0)):
        if (table := _by_position(program, angles, 2 * len(turn.firsts), turn.tokens_first)) is None:
            return None
        first, second = table[:, turn.firsts], table[:, turn.seconds]
        if not torch.allclose(first, second, atol=1e-6):
            return None
        tables.append(F.pad(first, (0, head_size // 2 - len(turn.firsts)), value=unturned).contiguous())
    return tables


def _by_position(program: Program, angles: Node, size: int, tokens_first: bool) -> torch.Tensor | None:
    positions = program.placeholder("positions")
    inputs = [node for node in ancestors([angles]) if node.op == "placeholder"]
    tokens = program.symbol("tokens")
    by_token = (1, tokens, 1, size) if tokens_first else (1, 1, tokens, size)
    if inputs != [positions] or (1, 1, *shape(angles))[-4:] != by_token:
        return None

    def at(places: torch.Tensor) -> torch.Tensor:
        return program.evaluate(angles, {positions: places[None]}).reshape(-1, size)

    table = at(torch.arange(program.max_context))
    samples = torch.tensor([program.max_context - 1, 0]), torch.tensor([1])
    return table if all(torch.allclose(at(each), table[each], atol=1e-6) for each in samples) else None


def _sums_of_products(node: Node) -> Iterator[tuple[Node, Node, Node, Node]]:
    """Each way to read it as `a * b + c * d`."""
    for left, right in either_order(node) if is_call(node, aten.add.Tensor) else ():
        if is_call(left, aten.mul.Tensor) and is_call(right, aten.mul.Tensor):
            for first in either_order(left):
                for second in either_order(right):
                    if all(isinstance(each, Node) for each in (*first, *second)):
                        yield *first, *second


def _pairs(own: Columns, partner: Columns) -> tuple[list[int], list[int]] | None:
    """The places that take their partner negated, and those partners, if every head pairs them alike."""
    if own.projection is not partner.projection or own.numbers.shape != partner.numbers.shape:
        return None
    places = {number: place for place, number in enumerate(own.numbers[0].tolist())}
    firsts = (partner.numbers[0] < 0).nonzero()[:, 0].tolist()
    seconds = [places.get(-number, -1) for number in partner.numbers[0, firsts].tolist()]
    if sorted(firsts + seconds) != list(range(own.numbers.shape[1])):
        return None
    turned = torch.cat([-own.numbers[:, seconds], own.numbers[:, firsts]], 1)
    return (firsts, seconds) if partner.numbers[:, firsts + seconds].equal(turned) else None


def _joins_two(node: Any) -> bool:
    return is_call(node, aten.cat.default) and len(node.args[0]) == 2 and arguments(node)["dim"] in (-1, 3)


def _is_half_turn(node: Any, source: Any) -> bool:
    if not _joins_two(node):
        return False
    negated, first = node.args[0]
    half = shape(node)[-1] // 2
    return is_call(negated, aten.neg.default) and all(
        _is_half(part, source, start, half) for part, start in ((negated.args[0], half), (first, 0))
    )


def _is_half(node: Any, source: Any, start: int, half: int) -> bool:
    if not is_call(node, aten.slice.Tensor):
        return False
    whole, dim, begin, _, step = arguments(node).values()
    return whole is source and dim in (-1, 3) and (begin or 0, step, shape(node)[-1]) == (start, 1, half)
