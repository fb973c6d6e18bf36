"""What a model costs, layer by layer, at the precisions asked for and at those that each device holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the runtime is too slow to import for a type
    from qplan.runtime.format.state import StateSpec


@dataclass(frozen=True)
class Step:
    """One pass: `batch` sequences each add `new_tokens` to the `context` tokens already cached.

    Prefill is `Step(prompt, 0)` and decode is `Step(1, context)`. A model with no phases ignores it.
    """

    new_tokens: int = 1
    context: int = 0
    batch: float = 1  # a mean, where groups are unequal
    encodes: bool = False  # an encoder-decoder's first pass, ahead of which its encoder runs


@dataclass(frozen=True)
class Scaled:
    """A quantity that grows with a pass's tokens, and with its sequences (one row of logits each)."""

    fixed: float = 0.0
    per_token: float = 0.0
    per_sequence: float = 0.0
    once: float = 0.0  # in the pass that encodes

    def __add__(self, other: Scaled) -> Scaled:
        return Scaled(
            self.fixed + other.fixed,
            self.per_token + other.per_token,
            self.per_sequence + other.per_sequence,
            self.once + other.once,
        )

    def at(self, step: Step) -> float:
        fixed = self.fixed + self.once * step.encodes
        return fixed + (self.per_token * step.new_tokens + self.per_sequence) * step.batch


@dataclass(frozen=True)
class Cost:
    flops: float = 0.0
    bytes: float = 0.0  # read from or written to memory

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.bytes + other.bytes)


@dataclass(frozen=True)
class CacheCost:
    """The work of one operator on the state that it keeps of a sequence."""

    flops_per_pair: float  # for one new token and one token that it attends to
    bytes_per_token: int  # keys and values
    window: int | None = None
    heads: int = 0  # of queries
    most_rows: int | None = None  # that it holds, all of which a static graph reads; None: the context
    flops_per_token: float = 0.0  # of a recurrence, whatever the context
    state_bytes: int = 0  # of a recurrence, which a pass reads and writes once

    def at(self, step: Step) -> Cost:
        seen = step.context + step.new_tokens
        if self.window is not None:
            seen = min(seen, self.window + step.new_tokens - 1)
        # The whole rectangle of scores counts, masked or not, as in torch's FLOP counter.
        flops = (self.flops_per_pair * seen + self.flops_per_token) * step.new_tokens
        moved = self.bytes_per_token * (seen + step.new_tokens) + 2 * self.state_bytes
        return Cost(flops * step.batch, moved * step.batch)


@dataclass(frozen=True)
class ExpertCost:
    """The weights of a mixture of experts, of which a pass reads those that its tokens are routed to."""

    bytes: float  # of all the experts
    share: float  # of the experts, that one token uses

    def at(self, step: Step) -> Cost:
        return Cost(0.0, self.bytes * (1 - (1 - self.share) ** (step.new_tokens * step.batch)))


@dataclass(frozen=True)
class Layer:
    """The run of nodes between two legal cuts."""

    name: str
    flops: Scaled
    bytes: Scaled
    weights: Mapping[str, int] = field(default_factory=dict)  # bytes by identity: tied weights share a key
    caches: tuple[CacheCost, ...] = ()
    scratch_bytes: Scaled = Scaled()  # the activations that exist while it runs
    cut_bytes: Scaled = Scaled()  # every tensor that is live after it; the model's outputs for the last layer
    operators: int = 1
    kinds: frozenset[str] = frozenset()  # of its operators, as PyTorch names them: "linear", "embedding"
    experts: tuple[ExpertCost, ...] = ()
    states: tuple[StateSpec, ...] = ()  # what it keeps of each sequence
    attention_flops: float = 0.0  # of `flops`: those of attention that has no cache
    widest: Layer | None = None  # itself in the runner's widest pass, if that is wider than the timed one

    def cost(self, step: Step) -> Cost:
        own = Cost(self.flops.at(step), self.bytes.at(step))
        parts: tuple[CacheCost | ExpertCost, ...] = (*self.caches, *self.experts)
        return sum((part.at(step) for part in parts), own)

    def state_bytes(self, context: int) -> int:
        """Held for one sequence of that many tokens."""
        return sum(spec.bytes_at(context) for spec in self.states)

    def exported_bytes(self, length: int) -> int:
        """Moved when a sequence of that length is handed to another stage."""
        return sum(spec.exported_bytes(length) for spec in self.states)


@dataclass(frozen=True)
class Encoding:
    """An encoder-decoder's first `layers` run once for a request, and have no part in decoding."""

    layers: int
    prompt_passes: tuple[int, ...]  # the tokens of each pass with which the decoder opens its answer


@dataclass(frozen=True)
class Profile:
    layers: tuple[Layer, ...]
    autoregressive: bool
    input_bytes: Scaled = Scaled()
    uncosted: Mapping[str, str] = field(default_factory=dict)  # operators with no cost rule, and where
    on_device: Mapping[str, tuple[Layer, ...]] = field(default_factory=dict)  # at the bytes that it holds
    refusals: Mapping[str, str] = field(default_factory=dict)  # by device: the precision that it lacks
    on_prefill: Mapping[str, tuple[Layer, ...]] = field(default_factory=dict)  # in a device's second engine
    encoding: Encoding | None = None
    vocabulary: int = 0  # of the tokenizer that the runner holds

    def layers_on(self, device: str, phase: str = "") -> tuple[Layer, ...]:
        if phase == "prefill" and device in self.on_prefill:
            return self.on_prefill[device]
        return self.on_device.get(device, self.layers)

    @property
    def phases(self) -> tuple[str, ...]:
        return ("prefill", "decode") if self.autoregressive else ("forward",)
