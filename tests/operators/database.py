"""The operators of `op_db` and their samples, as calls whose tensors are a model's inputs."""

import functools
import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qplan.data.inputs import DTYPES as INPUT_TYPES

DTYPES = ("float32", "int64", "bool")
_RANDOM = re.compile(
    r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|rand\w*|uniform|\w+_lowrank"
    r"|(new_)?empty\w*|resize(_as)?_|nn\.functional\.(\w*dropout\w*|rrelu|fractional_max_pool.d)"
)
_SHAPED_BY_VALUES = re.compile(
    r"argwhere|bincount|masked_select|nonzero|unique\w*|item|equal|allclose|nn\.functional\.one_hot"
)


@functools.cache
def operators():
    """By name, with the variant after a colon. The jiterator's run only on a GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    return {
        ":".join(filter(None, (op.name, op.variant_test_name))): op
        for op in op_db
        if "jiterator" not in op.name
    }


def pairs(dtypes=DTYPES):
    """Each operator with each of the types that PyTorch runs it at on a CPU."""
    return [
        (name, dtype)
        for dtype in dtypes
        for name, op in operators().items()
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
    ]


def is_ordinary(name):
    """Whether it is deterministic, has shapes that no value decides, and is neither `linalg` nor sparse."""
    base = name.partition(":")[0]
    other = base.startswith("linalg.") or "sparse" in base
    return not (other or _RANDOM.fullmatch(base) or _SHAPED_BY_VALUES.fullmatch(base))


@dataclass(eq=False)
class Call:
    """One sample. A tensor that no bundle could take as an input stays in it as a constant."""

    name: str
    dtype: str
    number: int  # its place among the operator's samples
    leaves: list
    structure: pytree.TreeSpec

    @functools.cached_property
    def places(self):
        return [place for place, leaf in enumerate(self.leaves) if _can_be_input(leaf)]

    @property
    def tensors(self):
        return [self.leaves[place] for place in self.places]

    @property
    def features(self):
        """What tells it from other samples, apart from sizes and values."""
        return {str(self.structure), *enumerate(map(_kind_of, self.leaves))}

    def __call__(self, tensors):
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        result = operators()[self.name].op(*args, **kwargs)
        return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]

    def __str__(self):
        shown = [
            f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves
        ]
        return f"#{self.number} {pytree.tree_unflatten(shown, self.structure)}".replace("'", "")


def samples_of(name, dtype):
    """The leaves and the structure of each one's arguments. `sample_inputs` is slow: it walks the stack."""
    op = operators()[name]
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    for sample in op.sample_inputs_func(op, "cpu", getattr(torch, dtype), False):
        yield pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))


@functools.cache
def calls_of(name, dtype):
    """Its samples, with those that differ most in form first.

    No bundle could be given one whose first tensor is empty or sparse, so those are left out.
    """
    calls = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(samples_of(name, dtype))
    for number, (leaves, structure) in enumerate(samples):
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if all(x.layout == torch.strided for x in tensors) and all(x.numel() for x in tensors[:1]):
            calls.append(Call(name, dtype, number, [_plain(leaf) for leaf in leaves], structure))
    return _varied(calls)


def _varied(calls):
    """Greedily, the sample that shows the most features not yet seen. The rest follow in a random order."""
    random.Random(0).shuffle(calls)
    unseen, chosen = {call: call.features for call in calls}, []
    while any(unseen.values()):
        # A scalar or an empty tensor is not first, since hard values need room.
        chosen.append(max(unseen, key=lambda call: (bool(chosen) or _roomy(call), len(unseen[call]))))
        shown = unseen.pop(chosen[-1])
        unseen = {call: features - shown for call, features in unseen.items()}
    return [*chosen, *unseen]


def _roomy(call):
    sizes = [leaf.numel() for leaf in call.leaves if isinstance(leaf, torch.Tensor)]
    return all(sizes) and all(size > 4 for size in sizes[:1])


def _kind_of(leaf):
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim, leaf.numel() == 0
    return repr(leaf)


def _can_be_input(leaf):
    dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    return dense and leaf.numel() > 0 and str(leaf.dtype).removeprefix("torch.") in INPUT_TYPES


def _plain(leaf):
    return leaf.detach().clone(memory_format=torch.contiguous_format) if _can_be_input(leaf) else leaf
