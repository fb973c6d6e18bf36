"""Gives each layer its FLOPs and bytes, from its nodes and their shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import sympy
from torch.fx import Node

from qplan.data.precisions import EffectivePrecisions
from qplan.data.profile import CacheCost, ExpertCost, Layer, Profile, Scaled
from qplan.data.target import Target, Workload
from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.rewrite import calls
from qplan.passes.cost_rules import VIEWS, bytes_of, flops_of
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.exact_weights import exact_formats
from qplan.passes.file_weights import kept_format
from qplan.passes.layers import LayerNodes, recomputed
from qplan.passes.ops import aten
from qplan.passes.program import (
    Dim,
    Program,
    arguments,
    byte_size,
    is_call,
    is_constant,
    scope,
    shape,
    size_at,
)
from qplan.passes.quantise.matrices import bytes_at, held_bytes
from qplan.passes.shard.costs import expected_scale_groups, obstacle, with_divisions
from qplan.passes.states import recurrent_state, refuse_recurrence, state_of
from qplan.runtime.format.state import RecurrentState, RowState

_UNCACHED = ops.attention, aten.scaled_dot_product_attention.default


def profile_on(program: Program, layers: tuple[LayerNodes, ...], target: Target) -> Profile:
    """The profile, with what it becomes on each device whose engine holds other precisions than it says."""
    workload = target.workload
    divides = sum(device.capabilities.collectives for device in target.devices.values()) > 1
    cached = functools.cache(lambda precisions: profile(program, layers, workload, precisions, divides))

    def at(precisions: EffectivePrecisions) -> Profile:
        return cached(dataclasses.replace(precisions, notes=(), arithmetic="fp32"))

    on_device, on_prefill, refusals, exact = {}, {}, {}, False
    for name, device in target.devices.items():
        try:
            refuse_recurrence(program, device)
            precisions = effective_precisions(program, device, workload)
        except QplanError as error:
            refusals[name] = str(error)
        else:
            on_device[name], exact = at(precisions).layers, exact or precisions.exact
        if device.prefill:
            precisions = effective_precisions(program, device.prefill, workload)
            on_prefill[name] = at(precisions).layers
    stated = EffectivePrecisions(workload.weights, workload.cache_type, exact=exact)
    return dataclasses.replace(at(stated), on_device=on_device, on_prefill=on_prefill, refusals=refusals)


def profile(
    program: Program,
    layers: tuple[LayerNodes, ...],
    workload: Workload,
    precisions: EffectivePrecisions | None = None,
    divides: bool = False,
) -> Profile:
    """An operator with no rule is charged its bytes and one FLOP for each four of them, and is reported."""
    precisions = precisions or EffectivePrecisions(workload.weights, workload.cache_type)
    uncosted: dict[str, str] = {}
    mixtures = {node: _per_choice(node) for node in calls(program, *ops.EXPERTS)}
    dense, sparse = (mixtures, {}) if precisions.every_expert else ({}, mixtures)
    matrices = held_bytes(program, workload, precisions.weights, precisions.rotates)
    if precisions.widens_floats:
        matrices = {w: size for w, size in matrices.items() if kept_format(w, workload) != "fp16"}
    if precisions.widens_experts:
        stacked = {arguments(node)["weight"] for node in mixtures}
        matrices = {w: size for w, size in matrices.items() if w not in stacked or size < bytes_at(w, "fp16")}
    if precisions.exact:
        matrices = {weight: bytes_at(weight, name) for weight, name in exact_formats(program).items()}

    def stored(node: Node) -> Dim:
        return matrices.get(node) or byte_size(node)

    def flops(node: Node) -> Dim:
        known = flops_of(node)
        return (bytes_of(node, byte_size) // 4 if known is None else known) * dense.get(node, 1)

    def moved(node: Node) -> Dim:
        return bytes_of(node, lambda x: 0 if node in sparse and is_constant(x) else stored(x))

    def scratch(node: Node) -> Dim:
        if not is_call(node, ops.expert_sum):
            return byte_size(node) * dense.get(node, 1)
        x = arguments(node)["x"]  # it is spread over every expert, or else each choice has its result
        return byte_size(node) + (byte_size(x) * dense[node] if dense else byte_size(node) * shape(x)[-2])

    charged: set[Node] = set()
    result = []
    for layer in layers:
        operands = [operand for node in layer.nodes for operand in node.all_input_nodes]
        derived = recomputed([*operands, *layer.live_after], layers)
        nodes = [*(node for node in derived if node not in charged), *layer.nodes]
        charged.update(derived)
        for node in nodes:
            if flops_of(node) is None:
                uncosted.setdefault(str(node.target), scope(node) or layer.name)
        read = [operand for node in (*derived, *layer.nodes) for operand in node.all_input_nodes]
        states = {
            n: recurrent_state(n)
            if is_call(n, *ops.RECURRENT)
            else state_of(n, precisions, program.max_context)
            for n in nodes
            if is_call(n, *ops.STATEFUL)
        }
        result.append(
            Layer(
                name=layer.name,
                flops=_scaled(program, map(flops, nodes)),
                bytes=_scaled(program, map(moved, nodes)),
                experts=tuple(
                    ExpertCost(int(stored(weight)), float(1 / sparse[node]))
                    for node in nodes
                    for weight in node.all_input_nodes
                    if node in sparse and is_constant(weight)
                ),
                weights={node.name: int(stored(node)) for node in read if is_constant(node)},
                caches=tuple(_cache_cost(node, spec) for node, spec in states.items()),
                states=tuple(states.values()),
                scratch_bytes=_scaled(
                    program, (scratch(node) for node in nodes if not is_call(node, *VIEWS))
                ),
                cut_bytes=_scaled(program, map(byte_size, layer.live_after)),
                operators=sum(not is_call(node, *VIEWS) for node in nodes),
                kinds=frozenset(_kind(node) for node in nodes if not is_call(node, *VIEWS)),
                attention_flops=_scaled(program, (flops(n) for n in nodes if is_call(n, *_UNCACHED))).fixed,
            )
        )
    if not (indivisible := obstacle(program)) and divides:
        scale_group = expected_scale_groups(program, workload, precisions)
        result = with_divisions(
            result, program, layers, scale_group, (flops, moved), functools.partial(_scaled, program)
        )
    input_bytes = _scaled(program, map(byte_size, program.graph.find_nodes(op="placeholder")))
    vocabulary = int(shape(layers[-1].live_after[0])[-1]) if program.autoregressive else 0
    return Profile(
        tuple(result),
        program.autoregressive,
        input_bytes,
        uncosted,
        vocabulary=vocabulary,
        indivisible=indivisible,
    )


def _per_choice(node: Node) -> sympy.Rational:
    """The experts that a mixture has, for each that a token chooses."""
    given = arguments(node)
    return sympy.Rational(given["experts"], shape(given["chosen"])[-1])


def _kind(node: Node) -> str:
    if is_call(node, ops.cached_attention, aten.scaled_dot_product_attention.default):
        return "attention"
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")


def _cache_cost(node: Node, spec: RowState | RecurrentState) -> CacheCost:
    if isinstance(spec, RecurrentState):
        # For each element: a decay, an update and a read, and one more read for the delta rule.
        flops = 2 if is_call(node, ops.causal_conv) else 7 if arguments(node)["beta"] else 5
        return CacheCost(0, 0, flops_per_token=flops * math.prod(spec.shape), state_bytes=spec.live_bytes)
    heads = arguments(node).get("heads", 0)  # a convolution has none, and only moves its rows
    seen = None if spec.lookback is None else spec.lookback + 1
    return CacheCost(4 * shape(node)[-1] if heads else 0, spec.token_bytes, seen, heads, spec.most_rows)


def _scaled(program: Program, terms: Iterable[Dim]) -> Scaled:
    total = sympy.Add(*terms)
    if not program.autoregressive:
        return Scaled(size_at(total, program.typical_sizes))
    tokens, rows = program.symbol("tokens"), program.symbol("rows")
    sizes = program.typical_sizes  # of an encoder's input
    fixed, token, row = (size_at(total, sizes | {tokens: t, rows: r}) for t, r in ((0, 0), (1, 0), (0, 1)))
    return Scaled(fixed, token - fixed, row - fixed)
