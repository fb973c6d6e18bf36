"""What a caller gives a program and gets back, as a bundle's manifest states it."""

from qplan.data.inputs import Axis, axes_of
from qplan.passes.canonical.lookups import index_limits
from qplan.passes.canonical.non_finite import refused_values
from qplan.passes.program import ENCODER_INPUT, Program
from qplan.runtime.format import manifest


def interface(program: Program) -> manifest.Manifest:
    """A manifest of the inputs and outputs alone, which is enough to check arrays and to make some up."""
    inputs, limits = program.request_inputs, index_limits(program)
    return manifest.Manifest(
        inputs=[
            manifest.InputEntry(
                spec.name,
                spec.dtype,
                [d.name if isinstance(d, Axis) else d for d in spec.shape],
                spec.fill,
                limits.get(ENCODER_INPUT if program.encoder_input else spec.name),
            )
            for spec in inputs
        ],
        axes={
            name: manifest.AxisEntry(axis.low, axis.high, axis.typical, axis.step)
            for name, axis in axes_of(inputs).items()
        },
        outputs=program.output_names[: 1 if program.autoregressive else None],  # not the hidden states
        decoder=None,
        stages=[],
        phases={},
        files={},
        refuses=refused_values(program),
    )
