"""Finds a module's weights in a checkpoint, under whatever keys and wrappers training left them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from qplan.errors import QplanError
from qplan.passes.load.prepare import converted

_DEEPEST = 4
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_USUAL_KEYS = {"state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights"}


def leaves(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything in nested dicts and lists, by dotted name."""
    if (
        depth == _DEEPEST
        or prefix.endswith("_extra_state.")
        or not isinstance(content, Mapping | list | tuple)
    ):
        yield prefix[:-1], content
        return
    for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
        if isinstance(content, Mapping) or not isinstance(item, int | float):  # histories are long
            yield from leaves(item, f"{prefix}{key}.", depth + 1)


def is_usual(key: str) -> bool:
    return set(filter(None, key.split("."))) <= _USUAL_KEYS


def usual(keys: Sequence[str], place: str) -> tuple[str, tuple[str, ...]]:
    """Of the keys under which a checkpoint has the model, the one that is meant; and a note on the rest."""
    if len(keys) == 1:
        return keys[0], ()
    plain = list(filter(is_usual, keys))
    listed = ", ".join(f"`{key.rstrip('.')}`" for key in keys if [key] != plain)[:200]
    if len(plain) != 1:
        raise QplanError(
            f"{place}: it holds several models, under {listed}; save the one that you want alone"
        )
    taken = f"those under `{plain[0].rstrip('.')}`" if plain[0] else "its outermost ones"
    return plain[0], (f"the checkpoint has other weights too, under {listed}; qplan took {taken}",)


def load_state(module: torch.nn.Module, content: Any, place: str, model_class: str) -> tuple[str, ...]:
    """Every weight of `module` comes from `content`, or it is refused. Returns notes."""
    own = module.state_dict(keep_vars=True)
    found = {
        name: item
        for name, item in leaves(content)
        if isinstance(item, torch.Tensor) or name.endswith("_extra_state")
    }
    state, notes = _select(found, list(own), place)
    # safetensors and transformers save a tied weight once.
    by_identity = {id(own[name]): item for name, item in state.items() if name in own}
    state = {name: by_identity[id(item)] for name, item in own.items() if id(item) in by_identity} | state
    for name, item in state.items():
        if isinstance(item, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
            _check_type(name, item, own[name], place)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n", 1)[-1].split())[:300]
        raise QplanError(
            f"{place}: it does not fit {model_class}: {cause} Name the class that it was saved from"
        ) from error
    return (*notes, *converted(state.values()))


def _select(
    found: Mapping[str, Any], wanted: list[str], place: str
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """What stands under the prefix that has most of the `wanted` names, by those names."""
    bare = {_WRAPPERS.sub("", name): name for name in wanted}
    unwrapped = {_WRAPPERS.sub("", name): item for name, item in found.items()}
    if len(bare) == len(wanted) and len(unwrapped) == len(found):
        found = unwrapped
    else:  # a part that is really called `module`
        bare = dict(zip(wanted, wanted, strict=True))
    matches: Counter[str] = Counter()
    for name in found:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        matches.update(name[:start] for start in starts if name[start:] in bare)
    most = max(matches.values(), default=0)
    best = [prefix for prefix, count in matches.items() if count == most] or [""]
    prefix, notes = usual(best, place) if 2 * most > len(wanted) else (best[0], ())

    if not notes and not is_usual(prefix):  # it may be a part of a larger model
        notes = (f"took the weights under `{prefix[:-1]}`",)
    inner = tuple(other for other in best if len(other) > len(prefix))
    names = (name for name in found if name.startswith(prefix) and not name.startswith(inner))
    state = {name.removeprefix(prefix): found[name] for name in names}
    state.pop("n_averaged", None)  # AveragedModel's own
    return {bare.get(name, name): item for name, item in state.items()}, notes


def _check_type(name: str, stored: torch.Tensor, own: torch.Tensor, place: str) -> None:
    """Refuses quantised values, which `load_state_dict` would cast to floats without their scales."""
    if stored.is_meta or own.is_meta:
        raise QplanError(f"{place}: `{name}` is on the meta device, and has no values; use a real one")
    if own.is_floating_point() and (not stored.is_floating_point() or stored.element_size() == 1):
        raise QplanError(
            f"{place}: its weights are already quantised (`{name}` is {stored.dtype});"
            " give the original checkpoint, and use --weights"
        )
