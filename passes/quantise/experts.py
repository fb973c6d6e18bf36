"""What the quantiser must know of a mixture of experts."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
from torch.fx import Node

from qplan.data.weights import QuantisedWeight
from qplan.passes import ops
from qplan.passes.canonical.expansions.hazards import HEAVY
from qplan.passes.program import arguments, is_call, shape


def active_share(node: Node) -> float:
    """Of its weight, the share that one token reads."""
    if not is_call(node, *ops.EXPERTS):
        return 1.0
    given = arguments(node)
    return int(shape(given["chosen"])[-1]) / given["experts"]


def is_router(readers: Collection[Node]) -> bool:
    """Whether a matrix's results choose experts."""
    seen, pending = set(readers), list(readers)
    while pending:
        node = pending.pop()
        for user in node.users.keys() - seen:
            if is_call(user, *ops.EXPERTS) and arguments(user)["chosen"] is node:
                return True
            if not is_call(user, *HEAVY):
                seen.add(user)
                pending.append(user)
    return False


def stacked(parts: Sequence[QuantisedWeight]) -> QuantisedWeight:
    """Integer matrices of one format, one above the other."""
    scales = np.concatenate([part.scales for part in parts if part.scales is not None])
    return dataclasses.replace(
        parts[0], values=np.concatenate([part.quants for part in parts]), scales=scales
    )
