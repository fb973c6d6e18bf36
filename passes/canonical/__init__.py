"""Rewrites the many spellings of an operation into the one that costs and back ends know."""

from qplan.passes.canonical import activation, attention, batch_norm, linear, lookups, rms_norm, rows, tidy
from qplan.passes.program import Program

# Operators that the passes here take as they are, so tracing need not expand them.
REWRITTEN = {*tidy.REWRITTEN, *linear.REWRITTEN, *batch_norm.REWRITTEN, *attention.REWRITTEN}


def canonicalise(program: Program) -> Program:
    """Rewrites the graph in place. What it computes stays the same, up to rounding."""
    for rewrite in (
        tidy.unify_spellings,
        linear.recognise_linear,
        batch_norm.fold_batch_norm,
        rms_norm.recognise_rms_norm,
        activation.recognise_activations,
        attention.recognise_attention,
        linear.unflatten_linear,
        lookups.poison_stray_lookups,
        rows.select_rows,
    ):
        rewrite(program)
        tidy.simplify(program)
    return program
