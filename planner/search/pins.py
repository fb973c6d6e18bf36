"""Fits `--split`, `--prefill` and `--decode` to a model's layers and a target's devices."""

import difflib
from collections.abc import Collection
from itertools import groupby

from qplan.data.groups import devices_of
from qplan.data.pins import Pin, PinOption
from qplan.data.plan import Search
from qplan.data.profile import Encoding, Profile
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.planner.placement import Placement, has_group, repeats_only_at_ends


def pins_of(search: Search, profile: Profile, target: Target) -> tuple[Pin | None, ...]:
    """One for all phases if they are to be placed alike; else prefill's and decode's."""
    if profile.encoding:
        return (_of_halves(search, target, profile.encoding, len(profile.layers)),)
    given = {name: checked(each, target.devices, len(profile.layers)) for name, each in search.pins.items()}
    both, prefill, decode = map(given.get, ("split", "prefill", "decode"))
    if not (prefill or decode):  # a request of one token is never decoded
        return (
            (None, None)
            if profile.autoregressive and target.workload.new_tokens > 1 and not both
            else (both,)
        )
    if not profile.autoregressive:
        option = "--prefill" if prefill else "--decode"
        raise QplanError(f"{option}: this model generates no tokens, so it has one phase; use --split")
    pins = prefill or both, decode or both
    if not has_group(site for pin in pins for site, _ in pin or ()):
        return pins
    if all(pins) and pins[0] != pins[1]:
        raise QplanError(
            "--prefill and --decode: a plan with a group runs both phases alike; use --split alone"
        )
    return (pins[0] or pins[1],)


def _of_halves(search: Search, target: Target, encoding: Encoding, count: int) -> Pin | None:
    """`--prefill` places an encoder or a vision tower, and `--decode` the decoder, in even shares."""
    given, edge, first = search.pins, encoding.layers, "vision tower" if encoding.is_tower else "encoder"
    if given.keys() <= {"split"}:
        return checked(given["split"], target.devices, count) if given else None
    if given.keys() != {"prefill", "decode"}:
        raise QplanError(
            f"--prefill places this model's {first} ({edge} layers) and --decode its decoder"
            f" ({count - edge}); give both and no --split, or --split alone"
        )
    sizes: list[tuple[str, int]] = []
    for option, layers in ((given["prefill"], edge), (given["decode"], count - edge)):
        pin = checked(option, target.devices, layers)
        spare, unsized = layers - sum(size or 0 for _, size in pin), sum(size is None for _, size in pin)
        shares = ((spare + i) // unsized for i in range(unsized))
        sizes += [(name, size or next(shares)) for name, size in pin]
    runs = tuple((name, sum(size for _, size in run)) for name, run in groupby(sizes, lambda part: part[0]))
    text = ",".join(f"{name}:{size}" for name, size in runs)
    return checked(PinOption("--prefill and --decode, which make", text, runs), target.devices, count)


def honours(placement: Placement, pin: Pin | None) -> bool:
    return pin is None or (
        len(placement) == len(pin)
        and all(a == b and n in (m, None) for (a, m), (b, n) in zip(placement, pin, strict=True))
    )


def checked(given: PinOption, devices: Collection[str], layer_count: int) -> Pin:
    """Its pin, if at least one placement of `layer_count` layers on these devices honours it."""
    pin, refuse = given.pin, given.refusal
    for name in given.devices:
        if name not in devices:
            close = difflib.get_close_matches(name, devices, n=1)
            cure = f"did you mean {close[0]}?" if close else f"use {', '.join(devices)}"
            raise refuse(f"the target has no device {name}; {cure}")
    if any(len({*devices_of(site)}) < len(devices_of(site)) for site, _ in pin):
        raise refuse("a device appears twice in a group; name each member once")
    if not repeats_only_at_ends([site for site, _ in pin]):
        raise refuse("a device appears twice; only the two ends may share one, as in a,b,a or a+b,c,a+b")
    least = sum(layers or 1 for _, layers in pin)
    if least > layer_count:
        raise refuse(f"needs {least} layers and the model has {layer_count}; ask for fewer")
    if least < layer_count and all(layers for _, layers in pin):
        raise refuse(f"places {least} of the model's {layer_count} layers; drop one count to place the rest")
    return pin
