"""Costs a vision-language model as one run of layers: its tower's, once for each tile, then its decoder's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qplan.data.inputs import Axis, axes_of
from qplan.data.profile import Encoding, Layer, Profile, Scaled
from qplan.data.target import PREFILL_CHUNK, Target
from qplan.passes import costs
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program
from qplan.passes.vision.parts import tower_workload


def profile_on(program: Program, layers: tuple[LayerNodes, ...], target: Target, tiles: int) -> Profile:
    """Time is for the planned image, and memory for the largest."""
    tower = program.parts[0]
    count, own = (
        sum(layer.encodes for layer in layers),
        replace(target, workload=tower_workload(target.workload)),
    )
    seen, text = (
        costs.profile_on(tower, layers[:count], own),
        costs.profile_on(program, layers[count:], target),
    )
    inputs = tuple(
        replace(x, shape=tuple(replace(d, typical=d.high) if isinstance(d, Axis) else d for d in x.shape))
        for x in tower.inputs
    )
    widest = (
        costs.profile(replace(tower, inputs=inputs), layers[:count], own.workload)
        if axes_of(inputs)
        else seen
    )

    def for_each_tile(costed: Sequence[Layer]) -> tuple[Layer, ...]:
        return tuple(
            replace(
                layer,
                flops=Scaled(once=tiles * layer.flops.fixed),
                bytes=Scaled(once=tiles * layer.bytes.fixed),
                cut_bytes=Scaled(once=tiles * layer.cut_bytes.fixed),
                attention_flops=tiles * layer.attention_flops,
                operators=tiles * layer.operators,
                weights={f"tower.{key}": size for key, size in layer.weights.items()},
                scratch_bytes=largest.scratch_bytes,
            )
            for layer, largest in zip(costed, widest.layers, strict=True)
        )

    def joined(by_device: Mapping[str, tuple[Layer, ...]]) -> dict[str, tuple[Layer, ...]]:
        return {name: (*for_each_tile(seen.layers_on(name)), *rest) for name, rest in by_device.items()}

    chunks, rest = divmod(target.workload.prompt_tokens, PREFILL_CHUNK)
    return replace(
        text,
        layers=(*for_each_tile(seen.layers), *text.layers),
        on_device=joined(text.on_device),
        on_prefill=joined(text.on_prefill),
        uncosted={**seen.uncosted, **text.uncosted},
        refusals={**seen.refusals, **text.refusals},
        input_bytes=replace(_ids_alone(text), once=tiles * seen.input_bytes.fixed),
        encoding=Encoding(count, (PREFILL_CHUNK,) * chunks + (rest,) * bool(rest), is_tower=True),
    )


def _ids_alone(text: Profile) -> Scaled:
    """A pass of text sends its ids and positions, and no features."""
    return replace(text.input_bytes, per_token=16)
