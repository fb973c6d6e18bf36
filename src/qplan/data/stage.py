"""What a back end is given, and what it gives back.

A stage is an onnx-ir graph of plain ONNX operators and the seven below, in the domain `qplan`. Every
value that comes from the model has a type and a shape. A dynamic dimension is a Python expression
over axis names, and each of those names is a whole dimension of some input of the stage.

Linear(x[..., K], weight[N, K], bias[N]?)
Activation(x), with `kind` one of ACTIVATIONS
Attention(q[B, T, heads * D], k[B, S, heads * D], v[B, S, heads * Dv], bias[B|1, heads|1, T, S]?),
    with `heads` and `scale`
CachedAttention(qkv[1, tokens, (heads + 2 * kv_heads) * D], positions[1, tokens], cos[P, D/2]?, sin[P, D/2]?),
    with `cache`, an index into StageGraph.caches. It rotates q and k, appends k and v to the cache, and
    attends causally. A fifth input, bias[heads, context], is added to the scores by the tokens' distance.
    A sixth, sinks[heads], is the score of one more key, whose value is zero. A seventh, ahead[1, tokens], is
    how many later tokens of the pass each also attends to, as an image's do.
LinearAttention(positions[1, tokens], q[1, tokens, key_heads * K], k[the same], v[1, tokens, heads * V],
    decay[1, tokens, heads or heads * K], beta[1, tokens, heads]?), with `state`, an index into
    StageGraph.recurrent, whose shape is [heads, K, V]. passes/scan.py has the recurrence.
CausalConv(positions[1, tokens], x[1, tokens, C], weight[taps, C], bias[C]?), with `silu`, and a `state` that
    holds the last rows of x, [taps - 1, C]
ExpertLinear(x[..., K], weight[experts * N, K], chosen[..., k], bias[experts * N]?) gives [..., k, N]: each
    token by each expert that it has chosen. The weight holds `experts` of them, and any other id gives
    zeros.
ExpertSum(x[..., k, K], weight, chosen[..., k], shares[..., k], bias?), likewise, gives [..., N]: each row by
    its own expert, and a token's results summed by their shares.
Sizes(), with `dims`, a list of such expressions: their values as an int64 vector

A member of a tensor-parallel group has two more, and every member has them in the same order:

AllReduce(x): the sum of the members' x, in rank order
Collect(x[..., widths[rank]]), with `widths`: on the leader, the members' x side by side; elsewhere x

A decoder's pass holds the new tokens of all its sequences end to end, along the axis `tokens`. A cut
without that axis comes from an encoder, and the engine keeps one for each sequence.

Any other causal convolution reads earlier tokens' rows, in plain operators. For the stage's `i`th
`ConvState`, the last inputs are `history.i.past`[1, tokens, lags, width], the rows from before this pass, and
`history.i.inside`[1, tokens, lags, 1], which is 1 where the row is in this pass instead. The last outputs are
`history.i.new`[1, tokens, width].

Ahead of those come the outputs `check.i`[1]. Each counts the faults that one check has found in this pass,
such as indices that are out of range.

Every weight is a float32 initializer. Those in `StageGraph.quantised` hold their dequantised values, and a
back end stores the quantised form instead. Integer activations are a QuantizeLinear straight into a
DequantizeLinear, with one float32 scale and one uint8 zero point. The weights that they meet are int8 with a
scale for each row; values within -64..64 run fastest, since larger ones need a guard against saturation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

from qplan.data.formats import Precision
from qplan.data.weights import QuantisedWeight
from qplan.runtime.format.state import RecurrentState, StoredState

DOMAIN = "qplan"
OPSET = 23
# The doc string of a node that torch.onnx wrote. It may take any form that ONNX allows, and have no shapes.
EXPORTED = "torch.onnx"
CONV_STATE = "history."  # starts the names of its tensors, which released stages hold
CHECK = "check."
EXPERTS = ("ExpertLinear", "ExpertSum")
ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Cache:
    """The attributes of one CachedAttention."""

    key: str  # the same whichever stage or engine holds it
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None
    outliers: bool = False  # a head cannot share one scale, so a quantised cache holds float16
    capacity: int | None = None  # of its `WindowCache`; None if it holds the whole context
    wide: bool = False  # it keeps 16 bits where the stage's other caches have 8


@dataclass(frozen=True)
class StageGraph:
    name: str
    graph: ir.Graph
    caches: tuple[Cache, ...] = ()
    max_context: int = 0  # 0 for a model with no phases
    quantised: Mapping[ir.Value, QuantisedWeight] = field(default_factory=dict)
    cache_precision: Precision = "fp32"
    arithmetic: Precision = "fp32"  # or fp16, of the matmuls at least
    states: tuple[StoredState, ...] = ()  # all that it keeps of a sequence; first those of `caches`, in order
    checks: Mapping[str, str] = field(default_factory=dict)  # by output, the error if that is not zero
    exact: bool = False  # `quantised` holds the model's own 16-bit floats, which must be multiplied in fp32
    in_group: bool = False  # it is one member's part of a stage, even if that part needs no exchange

    @property
    def recurrent(self) -> list[RecurrentState]:
        return [spec for spec in self.states if isinstance(spec, RecurrentState)]


@dataclass(frozen=True)
class StandIn:
    """What is verified where the build machine lacks the device."""

    how: Literal["same file on the CPU", "twin"]
    runs_on: str
    options: Mapping[str, Any] = field(default_factory=dict)  # in place of those of the artifact
    ran_on: str | None = None  # for readers, where `runs_on` says too little


@dataclass(frozen=True)
class Artifact:
    file: str  # relative to the back end's folder
    requirements: tuple[str, ...]  # what its engine needs from pip
    options: Mapping[str, Any] = field(default_factory=dict)  # JSON, for its engine alone
    stand_in: StandIn | None = None
    built_for: str | None = None  # for readers, where the device's `runs_on` says too little
    tools: Mapping[str, str] = field(default_factory=dict)  # the version of each that made or verifies it


def dims_of(value: ir.Value) -> list[int | str]:
    assert value.shape is not None, value.name
    return [dim if isinstance(dim, int) else str(dim.value) for dim in value.shape]


def dtype_of(value: ir.Value) -> str:
    assert value.dtype is not None, value.name
    return value.dtype.numpy().name
