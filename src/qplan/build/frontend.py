"""From a model as the user names it to its canonical graph, cut into layers."""

import dataclasses

from qplan.build import budget, capabilities
from qplan.build.emit import draft as drafting
from qplan.build.planning import Traced
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.target import Target
from qplan.passes.canonical import canonicalise
from qplan.passes.hook import NO_DUMP, Hook
from qplan.passes.layers import find_layers
from qplan.passes.load import load
from qplan.passes.tasks import Task
from qplan.passes.trace import trace


def trace_model(
    source: Source,
    target: Target,
    search: Search = Search(),
    options: Options = Options(),
    weights: bool = False,
    hook: Hook = NO_DUMP,
) -> tuple[Traced, Target]:
    """The model and its draft as layers, and the target with its workload fitted to the model."""
    progress, length, draft = options.progress, target.workload.prompt_tokens, None
    progress(f"loading {source.name}")
    model = load(source, length, weights, search.seed, budget.free_memory_bytes())
    model, target = model.fit(target)
    context = target.workload.max_context
    capabilities.check_activations(target, decoder=model.generates)

    def traced(model: Task, search: Search, draft: Traced | None) -> Traced:
        progress(f"tracing {model.place}")
        program = canonicalise(hook.run("trace", trace, model, context or 0), hook)
        return Traced(model, program, hook.run("find_layers", find_layers, program), search, draft)

    if options.draft:
        progress(f"loading the draft, {options.draft.name}")
        small = load(options.draft, length, weights, search.seed, budget.free_memory_bytes())
        small = drafting.paired(model, small, context, weights)
        draft = traced(small, drafting.search_for(search, target), None)
    main = traced(model, search, draft)
    main = dataclasses.replace(main, model=model.with_preprocessing(main.program, options))
    progress("planning")
    return main, target
