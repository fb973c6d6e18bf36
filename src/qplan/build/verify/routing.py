"""Finds the tokens that rounding may send to other experts: those whose router is near a tie."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qplan.passes.interpret import Call
from qplan.passes.ops import aten
from qplan.passes.program import arguments, is_call, shape


class RouterScores:
    """The input of each top-k in one run, as [tokens, choices, candidates] with the best the greatest."""

    def __init__(self) -> None:
        self.by_node: dict[Node, Tensor] = {}

    def recording(self, compute: Call) -> Call:
        def recorded(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if is_call(node, aten.topk.default):
                given = arguments(node)
                dynamic = [
                    axis for axis, size in enumerate(shape(given["self"])) if not isinstance(size, int)
                ]
                if len(dynamic) == 1 and dynamic[0] != given["dim"] % args[0].ndim:
                    scores = args[0].movedim((dynamic[0], given["dim"]), (0, -1)).float()
                    scores = scores.reshape(len(scores), -1, scores.shape[-1])
                    self.by_node[node] = scores if given["largest"] else -scores
            return compute(node, args, kwargs)

        return recorded


def near_ties(exact: RouterScores, rounded: RouterScores, tokens: int, margin: float) -> np.ndarray:
    """For each token, whether some choice is decided by under `margin` times what rounding does to it."""
    tied = torch.zeros(tokens, dtype=torch.bool)
    for node, scores in exact.by_node.items():
        if len(scores) == tokens and 0 < (count := arguments(node)["k"]) < scores.shape[-1]:
            best, places = scores.topk(count + 1)
            noise = (rounded.by_node[node].gather(-1, places) - best)[..., -2:].abs().amax(-1)
            tied |= (best[..., -2] - best[..., -1] <= margin * noise.maximum(noise.quantile(0.75))).any(-1)
    return tied.numpy()
