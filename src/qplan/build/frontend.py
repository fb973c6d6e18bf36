"""From a model as the user names it to its canonical graph, cut into layers."""

import dataclasses

from qplan.build import budget, capabilities, context
from qplan.build.emit import draft as drafting
from qplan.build.planning import Traced
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.passes.canonical import canonicalise
from qplan.passes.file_weights import following_file, mark_file_formats
from qplan.passes.hook import NO_DUMP, Hook
from qplan.passes.layers import find_layers
from qplan.passes.load import load
from qplan.passes.load.mtp import has_head, load_head
from qplan.passes.program import Program
from qplan.passes.quantise.matrices import find_matrices
from qplan.passes.tasks import Task
from qplan.passes.tasks.mtp_head import returning_hidden, with_hidden_output
from qplan.passes.trace import trace
from qplan.passes.vision.refusal import refusal


def trace_model(
    source: Source,
    target: Target,
    search: Search = Search(),
    options: Options = Options(),
    weights: bool = False,
    hook: Hook = NO_DUMP,
) -> tuple[Traced, Target]:
    """The model and its draft as layers, and the target with its workload fitted to the model."""
    progress, length, stated = options.progress, target.workload.prompt_tokens, target
    progress(f"loading {source.name}")
    model, target = load(source, length, weights, search.seed, budget.free_memory_bytes()).fit(target)
    least, models = target.workload.max_context or 0, [model]
    capabilities.check_activations(target, decoder=model.generates)
    if options.draft:
        progress(f"loading the draft, {options.draft.name}")
        as_text = dataclasses.replace(options.draft, text_only=True)  # a draft never gets the features
        small = load(as_text, length, weights, search.seed, budget.free_memory_bytes())
        models.append(drafting.paired(model, small, least, weights))
    elif options.mtp:
        progress("loading its multi-token prediction head")
        models.append(load_head(model, weights))
        model = returning_hidden(model)
    elif has_head(model):
        note = "its config names a multi-token prediction head, which is left out; --draft mtp drafts with it"
        model = dataclasses.replace(model, notes=(*model.notes, note))

    def traced(model: Task, search: Search, draft: Traced | None, tokens: int) -> Traced:
        progress(f"tracing {model.place}")
        program = canonicalise(hook.run("trace", trace, model, tokens), hook)
        program = with_hidden_output(program, model.place) if options.mtp else program
        mark_file_formats(program)
        layers = hook.run("find_layers", find_layers, program)
        if model.tower:
            program = dataclasses.replace(program, tower=(tower := _traced_tower(model.tower, hook)))
            seeing = hook.run("find_layers", find_layers, tower)
            layers = *(dataclasses.replace(layer, encodes=True) for layer in seeing), *layers
        return Traced(model, program, layers, search, draft)

    def with_draft(tokens: int) -> Traced:
        draft = traced(models[1], drafting.search_for(search, target), None, tokens) if models[1:] else None
        return traced(model, search, draft, tokens)

    try:
        main = with_draft(longest := context.longest(models[:1] if options.mtp else models, stated, least))
    except QplanError as error:
        if longest == least or "workload.max_context" not in str(error):  # that is then its cure
            raise
        main, target = with_draft(least), context.noted(target, f"since it cannot be traced at {longest}")
    main = dataclasses.replace(main, model=model.with_preprocessing(main.program, options))
    target = dataclasses.replace(
        target, workload=following_file(target.workload, find_matrices(main.program))
    )
    progress("planning")
    return context.settle(main, target)


def _traced_tower(tower: Task, hook: Hook) -> Program:
    try:
        program = canonicalise(hook.run("trace", trace, tower), hook)
    except QplanError as error:  # its cure is for a module of the user's own
        cause = str(error).removeprefix(f"{tower.place}: ")
        raise refusal(tower.place, cause.rpartition("; ")[0] or cause) from error
    mark_file_formats(program)
    return program
