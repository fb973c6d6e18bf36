"""Makes a transformers model's scans over its tokens one opaque operator, `linear_attention`.

A scan loops over tokens or chunks, so it has no graph of its own. A function is taken for one if it has the
parameters of one of the fused kernels that it stands in for. Before it is replaced, it is run on random
inputs of the same sizes, and must give what its replacement gives.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from qplan.passes import ops, scan
from qplan.passes.refusals import UncachedError

Attend = Callable[..., Tensor]  # as `linear_attention`, up to its positions
Form = Callable[..., Any]  # takes an `Attend`, and then the arguments of the function that it replaces

_L2_EPSILON = 1e-6
_USUAL_CHUNK, _PAST_CHUNK = 64, 7  # tokens
_TOLERANCE = 1e-3  # of the largest result
# Of random inputs. Decays are slow, so that one chunk shows in the next. Long keys would diverge.
_RANGES = {"g": (-0.1, 0.0), "A": (-0.1, 0.0), "beta": (0.0, 1.0), "key": (-0.1, 0.1)}


def _gated_delta(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Each is [1, tokens, heads, ...]."""
    size = key.shape[3]
    if options.get("use_qk_l2norm_in_kernel"):  # as RMS norms, for which the engines have kernels
        query, key = (
            F.rms_norm(x, [size], torch.full([size], scale), _L2_EPSILON / size)
            for x, scale in ((query, 1 / size), (key, size**-0.5))
        )
    else:
        query = query * size**-0.5
    y = attend(*(x.flatten(2) for x in (query, key, value, g)), beta, value.shape[2], key.shape[2])
    return y.reshape(value.shape), None


def _mamba2(attend: Attend, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> Tensor:
    """`x` is [1, tokens, heads, size], and each head has one decay."""
    dt = _time_step(dt, options.get("dt_bias"), options.get("dt_softplus"))
    low, high = options.get("dt_limit", (0.0, math.inf))
    if low > 0 or high < math.inf or not options.get("dt_softplus"):
        dt = dt.clamp(low, None if high == math.inf else high)
    y = attend(
        c.flatten(2), b.flatten(2), (x * dt[..., None]).flatten(2), dt * a, None, x.shape[2], b.shape[2]
    )
    y = y.reshape(x.shape)
    return y if options.get("D") is None else y + x * options["D"][:, None]


def _mamba(attend: Attend, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> Tensor:
    """`x` is [1, channels, tokens]. Each channel is a head of one value, with a decay for each row."""
    x, dt, b, c = (each.transpose(1, 2) for each in (x, dt, b, c))
    dt = _time_step(dt, options.get("delta_bias"), options.get("delta_softplus"))
    y = attend(c, b, x * dt, (dt[..., None] * a).flatten(2), None, x.shape[2], 1)
    y = y if options.get("D") is None else y + x * options["D"]
    y = y if options.get("z") is None else y * F.silu(options["z"].transpose(1, 2))
    return y.transpose(1, 2)


def _time_step(dt: Tensor, bias: Tensor | None, softplus: object) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


class _Scan(NamedTuple):
    form: Form  # takes the function's first five arguments in order, and the rest by name
    title: str


_FORMS = {  # by a function's first parameters
    ("query", "key", "value", "g", "beta"): _Scan(_gated_delta, "the gated delta rule"),
    ("hidden_states", "dt", "A", "B", "C", "chunk_size"): _Scan(_mamba2, "Mamba-2's scan"),
    ("hidden_states", "dt", "A", "B", "C", "D"): _Scan(_mamba, "Mamba's scan"),
}
_OPERANDS = 5


@contextmanager
def opaque_scans(decoder: torch.nn.Module) -> Iterator[None]:
    """Replaces the scans in the files that define the model's modules, and puts them back afterwards."""
    files = {sys.modules.get(type(module).__module__) for module in decoder.modules()}
    with ExitStack() as patches:
        for file in filter(None, files):
            for name, function in list(vars(file).items()):
                parameters = tuple(_signature(function).parameters)
                for first, (form, title) in _FORMS.items():
                    if parameters[: len(first)] == first:
                        patches.enter_context(
                            mock.patch.object(file, name, _replaced(function, form, name, title))
                        )
        yield


def _signature(item: Any) -> inspect.Signature:
    """Empty for what is no function. With `kernels` installed, transformers makes a scan a module."""
    with suppress(ValueError, TypeError):  # one that wraps a built-in may have none
        if isinstance(item, torch.nn.Module) or inspect.isfunction(item):
            return inspect.signature(getattr(item, "forward", item))
    return inspect.Signature()


def _replaced(function: Callable[..., Any], form: Form, called: str, title: str) -> Callable[..., Any]:
    signature, agrees = _signature(function), functools.cache(_agrees)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(name)
        described = tuple((name, _described(item)) for name, item in given.items())
        if not agrees(function, form, described):
            raise UncachedError(f"scans its tokens with {called}, which differs from {title}")
        return _apply(form, ops.linear_attention, given)

    return replacement


def _apply(form: Form, attend: Attend, given: Mapping[str, Any]) -> Any:
    names = list(given)
    return form(
        attend, *(given[name] for name in names[:_OPERANDS]), **{n: given[n] for n in names[_OPERANDS:]}
    )


class _Like(tuple[tuple[int | None, ...], torch.dtype]):
    """A tensor's shape, with None for the tokens, and its type."""


def _described(item: Any) -> Any:
    if isinstance(item, Tensor):
        return _Like((tuple(size if type(size) is int else None for size in item.shape), item.dtype))
    return tuple(item) if isinstance(item, list) else item


def _agrees(function: Callable[..., Any], form: Form, described: tuple[tuple[str, Any], ...]) -> bool:
    """Whether the two give the same on random inputs that pass the end of a chunk."""
    tokens = (dict(described).get("chunk_size") or _USUAL_CHUNK) + _PAST_CHUNK
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        generator = torch.Generator().manual_seed(0)

        def drawn(name: str, like: _Like) -> Tensor:
            shape, dtype = like
            unit = torch.rand([tokens if size is None else size for size in shape], generator=generator)
            low, high = _RANGES.get(name, (-0.5, 0.5))
            return (low + (high - low) * unit).to(dtype)

        given = {name: drawn(name, item) if isinstance(item, _Like) else item for name, item in described}
        attend = functools.partial(scan.linear_attention, positions=torch.arange(tokens)[None])
        expected, found = function(**given), _apply(form, attend, given)
        if isinstance(found, tuple):
            if not isinstance(expected, tuple) or expected[1:] != found[1:]:
                return False
            expected, found = expected[0], found[0]
        same_shape = isinstance(expected, Tensor) and expected.shape == found.shape
        return same_shape and bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
