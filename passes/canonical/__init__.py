"""Rewrites the many spellings of an operation into the one that costs and back ends know."""

from collections.abc import Callable

from qplan.passes.canonical import (
    activation,
    assignment,
    attention,
    batch_norm,
    batched_experts,
    cross_attention,
    expansions,
    experts,
    linear,
    lookups,
    non_finite,
    relative_bias,
    rms_norm,
    tidy,
)
from qplan.passes.canonical.caching import (
    causal,
    complex_product,
    conv_state,
    copies,
    positions,
    recurrence,
    rows,
    state,
)
from qplan.passes.hook import NO_DUMP, Hook
from qplan.passes.program import Program

# Operators that the passes here take as they are, so tracing need not expand them.
REWRITTEN = {
    *tidy.REWRITTEN,
    *linear.REWRITTEN,
    *batch_norm.REWRITTEN,
    *attention.REWRITTEN,
    *complex_product.REWRITTEN,
    *recurrence.REWRITTEN,
    *expansions.REWRITTEN,
}
_UNCOUNTED = (tidy.unify_spellings, recurrence.recognise_recurrence)  # they drop nodes without adding any


def canonicalise(program: Program, hook: Hook = NO_DUMP) -> Program:
    """Rewrites the graph in place. What it computes stays the same, up to rounding."""
    for rewrite in (
        expansions.expand_views_and_pads,
        tidy.unify_spellings,
        non_finite.note_nan_tests,
        assignment.expand_assignments,
        expansions.expand_norms,
        complex_product.expand_complex_products,
        linear.recognise_linear,
        batch_norm.fold_batch_norm,
        rms_norm.recognise_rms_norm,
        activation.recognise_activations,
        relative_bias.tabulate_biases,
        cross_attention.spell_out_cross_attention,
        causal.recognise_causal,
        recurrence.recognise_recurrence,
        conv_state.recognise_conv_state,
        recurrence.keep_tokens_first,
        positions.recognise_positions,
        attention.recognise_attention,
        linear.unflatten_linear,
        copies.separate_copies,
        batched_experts.recognise_batched_experts,
        experts.split_expert_projections,
        rows.restore_rows,
        state.refuse_other_state,
        rows.select_rows,
        non_finite.check_non_finite,
        expansions.expand_operators,
        lookups.check_indices,
    ):
        hook.run(rewrite.__name__, _tidily, rewrite, program)
    for node in program.graph.nodes:  # in the graph's order, so that how it was rewritten leaves no trace
        users = sorted(node.users)
        node.users.clear()
        node.users.update(dict.fromkeys(users))
    return program


def _tidily(rewrite: Callable[[Program], None], program: Program) -> Program:
    size = len(program.graph.nodes)
    rewrite(program)
    # A rewrite adds before it drops, so one that leaves the size alone has changed nothing but spellings.
    if len(program.graph.nodes) != size or rewrite in _UNCOUNTED:
        tidy.simplify(program)
    return program
