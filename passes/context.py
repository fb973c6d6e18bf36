"""Settles a decoder's context length between what the target asks for and what the model allows."""

import dataclasses

from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.passes.model import Model

_DEFAULT_CONTEXT = 2048


def fit_context(model: Model, target: Target) -> Target:
    if model.decoder is None:
        return target
    workload, limit = target.workload, model.decoder.max_positions
    request = workload.prompt_tokens + workload.new_tokens
    context = workload.max_context or max(request, _DEFAULT_CONTEXT)
    if context < 2:
        raise QplanError(
            f"{target.place('workload.max_context')}: a cache needs room for 2 tokens or more; raise it"
        )
    if limit is None or context <= limit:
        return dataclasses.replace(target, workload=dataclasses.replace(workload, max_context=context))

    # Every prompt that the model can take still runs, so a longer context is capped rather than refused.
    notes = [f"max_context is {limit}, all that the model has positions for"] if workload.max_context else []
    if request > limit:
        if target.limits != type(target.limits)():
            raise QplanError(
                f"{target.place('workload')}: the limits are for a request of {request} tokens, and {model.place}"
                f" has positions for {limit}; lower prompt_tokens or new_tokens"
            )
        prompt = max(1, limit * workload.prompt_tokens // request)
        workload = dataclasses.replace(workload, prompt_tokens=prompt, new_tokens=limit - prompt)
        notes.append(f"the workload is scaled down to the model's {limit} positions")
    workload = dataclasses.replace(workload, max_context=limit)
    return dataclasses.replace(target, workload=workload, notes=(*target.notes, *notes))
