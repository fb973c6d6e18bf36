"""What a model costs, layer by layer, at the precisions asked for and at those that each device holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from qplan.data.grain import Grain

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

    def __mul__(self, factor: float) -> Scaled:
        return Scaled(*(factor * each for each in (self.fixed, self.per_token, self.per_sequence, self.once)))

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

    def divided(self, part: float, held: float) -> CacheCost:
        """For a member that computes `part` of the heads, and has `held` of the keys and values."""
        return replace(
            self,
            flops_per_pair=self.flops_per_pair * part,
            bytes_per_token=round(self.bytes_per_token * held),
            heads=round(self.heads * part),
            flops_per_token=self.flops_per_token * part,
            state_bytes=round(self.state_bytes * part),
        )


@dataclass(frozen=True)
class ExpertCost:
    """The weights of a mixture of experts, of which a pass reads those that its tokens are routed to."""

    bytes: float  # of all the experts
    share: float  # of the experts, that one token uses

    def at(self, step: Step) -> Cost:
        return Cost(0.0, self.bytes * (1 - (1 - self.share) ** (step.new_tokens * step.batch)))


@dataclass(frozen=True)
class Division:
    """The part of a layer that a tensor-parallel group divides along one axis, such as its heads."""

    grain: Grain
    flops: Scaled
    bytes: Scaled
    weights: Mapping[str, int]  # bytes, by the keys of `Layer.weights`
    has_state: bool = False  # the layer's caches and states go with it
    has_experts: bool = False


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
    # In a group. Every member computes whatever no division covers.
    divisions: tuple[Division, ...] = ()
    exchanges: tuple[Scaled, ...] = ()  # the bytes of each all-reduce's tensor
    agreements: tuple[Scaled, ...] = ()  # further ones, if members round unalike: a router's scores
    ends_divided: bool = False  # the cut behind it carries a tensor of which each member has only a part
    gathered: Scaled = Scaled()  # the bytes of the logits, whose parts go to the leader
    state_share: float = 1.0  # of `states`, that a member holds

    def of_member(self, shares: Sequence[float], rank: int) -> Layer:
        """What one member of a group computes and holds of it. Its experts' load is the mean one."""
        own = replace(self, divisions=(), widest=self.widest and self.widest.of_member(shares, rank))
        for each in self.divisions:
            part = each.grain.parts(shares)[rank]
            own = replace(
                own,
                flops=own.flops + each.flops * (part - 1),
                bytes=own.bytes + each.bytes * (part - 1),
                weights={
                    key: n - int(each.weights.get(key, 0) * (1 - part)) for key, n in own.weights.items()
                },
            )
            if each.has_state:
                attends = any(x.heads for x in self.caches)  # a recurrence has a state for every head
                held = each.grain.state_parts(shares)[rank] if attends else part
                own = replace(own, caches=tuple(x.divided(part, held) for x in self.caches), state_share=held)
            if each.has_experts:
                own = replace(own, experts=tuple(replace(x, bytes=x.bytes * part) for x in self.experts))
        return own

    def cost(self, step: Step) -> Cost:
        own = Cost(self.flops.at(step), self.bytes.at(step))
        parts: tuple[CacheCost | ExpertCost, ...] = (*self.caches, *self.experts)
        return sum((part.at(step) for part in parts), own)

    def state_bytes(self, context: int) -> int:
        """Held for one sequence of that many tokens."""
        return round(self.state_share * sum(spec.bytes_at(context) for spec in self.states))

    def exported_bytes(self, length: int) -> int:
        """Moved when a sequence of that length is handed to another stage."""
        return sum(spec.exported_bytes(length) for spec in self.states)


@dataclass(frozen=True)
class Encoding:
    """An encoder-decoder's first `layers` run once for a request, and have no part in decoding."""

    layers: int
    prompt_passes: tuple[int, ...]  # the tokens of each pass with which the decoder opens its answer
    is_tower: bool = False  # they read an image, and the decoder then prefills its prompt as any other does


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
    indivisible: str | None = None  # why no tensor-parallel group can run it

    def layers_on(self, device: str, phase: str = "") -> tuple[Layer, ...]:
        if phase == "prefill" and device in self.on_prefill:
            return self.on_prefill[device]
        return self.on_device.get(device, self.layers)

    @property
    def phases(self) -> tuple[str, ...]:
        return ("prefill", "decode") if self.autoregressive else ("forward",)
