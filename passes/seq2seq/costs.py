"""Costs an encoder-decoder: its encoder runs once, and its decoder's stages keep what that leaves."""

from collections.abc import Sequence
from dataclasses import replace

from qplan.data.inputs import Axis, axes_of
from qplan.data.profile import Encoding, Layer, Profile, Scaled
from qplan.data.target import Target
from qplan.passes import costs
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, byte_size, size_at
from qplan.passes.states import cross_state


def profile_on(
    program: Program, layers: tuple[LayerNodes, ...], target: Target, prompt_passes: tuple[int, ...]
) -> Profile:
    """Time is for the encoder's typical input, and memory for its longest."""
    count = sum(layer.encodes for layer in layers)
    inputs = tuple(
        replace(x, shape=tuple(replace(d, typical=d.high) if isinstance(d, Axis) else d for d in x.shape))
        for x in program.inputs
    )
    longest = replace(program, inputs=inputs)
    typical = costs.profile_on(program, layers, target)
    widest = (
        costs.profile(longest, layers, target.workload).layers if axes_of(inputs[-1:]) else typical.layers
    )
    memory = set(layers[count - 1].live_after)
    read = [memory & {x for node in layer.nodes for x in node.all_input_nodes} for layer in layers]

    def converted(costed: Sequence[Layer]) -> tuple[Layer, ...]:
        result = []
        for index, layer in enumerate(costed):
            # An encoder's weight is loaded apart from the decoder's, even where the model ties them.
            if index < count:
                layer = replace(
                    layer,
                    flops=Scaled(once=layer.flops.fixed),
                    bytes=Scaled(once=layer.bytes.fixed),
                    cut_bytes=Scaled(once=layer.cut_bytes.fixed),
                    weights={f"encoder.{key}": size for key, size in layer.weights.items()},
                )
            else:
                passed_on = sum(map(byte_size, set().union(*read[index + 1 :])))
                layer = replace(
                    layer,
                    cut_bytes=replace(layer.cut_bytes, once=size_at(passed_on, program.typical_sizes)),
                    states=(*layer.states, *(cross_state(program, x) for x in sorted(read[index]))),
                )
            result.append(replace(layer, scratch_bytes=widest[index].scratch_bytes))
        return tuple(result)

    return replace(
        typical,
        layers=converted(typical.layers),
        on_device={name: converted(costed) for name, costed in typical.on_device.items()},
        input_bytes=replace(typical.input_bytes, fixed=0, once=typical.input_bytes.fixed),
        encoding=Encoding(count, prompt_passes),
    )
