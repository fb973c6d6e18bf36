"""Rope whose frequencies transformers changes once a sequence passes some length.

The change applies to the tokens already cached too, so a bundle's context ends where it would happen.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def rope_switch(decoder: Any) -> tuple[int, str] | None:
    """The longest sequence that has the first frequencies, and a note that says so."""
    found = []
    for path, module in decoder.named_modules():
        for layer_type, kind in _kinds(module).items():
            if kind == "longrope":
                parameters = module.config.rope_parameters
                length = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
            elif _switches(kind):
                length = module.original_max_seq_len
            else:
                continue
            reason = f"{path} ({kind}) changes its frequencies past {length} tokens"
            found.append((length, f"{reason}, which would spoil a cache; so the context is at most {length}"))
    return min(found, default=None)


@contextmanager
def fixed_rope(decoder: Any) -> Iterator[None]:
    """Keeps to the first frequencies, whatever the positions."""
    switching = {m: m.rope_type for m in decoder.modules() if any(map(_switches, _kinds(m).values()))}
    for module, original in switching.items():
        for layer_type in _kinds(module):  # a long sequence may have gone through it already
            prefix = f"{layer_type}_" if layer_type else ""
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
        module.rope_type = "default" if isinstance(original, str) else dict.fromkeys(original, "default")
    try:
        yield
    finally:
        for module, original in switching.items():
            module.rope_type = original


def _kinds(module: Any) -> dict[str, str]:
    """The kinds of its rope, by the type of layer."""
    kind = getattr(module, "rope_type", None)
    return kind if isinstance(kind, dict) else {"": kind} if isinstance(kind, str) else {}


def _switches(kind: str) -> bool:
    return kind == "longrope" or "dynamic" in kind
