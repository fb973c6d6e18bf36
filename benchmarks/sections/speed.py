"""Decode and prefill, against the fastest peer at the same weight precision."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence

import bundles
import variants
from bundles import Bundle
from models import Model
from options import Options
from race import EngineVariant, Rates, Worker, race, started
from report import Result, fastest, figure, mib, ratio, table

from sections import Measure
from sections.machine import Limits, limits

SHORT, LONG, PREFILL = "decode after 128", "decode after 1900", "prefill of 512"
CONTEXT = 2048  # that of the default target
_TARGETS = {
    SHORT: {"fp32": 1.0, "fp16": 1.1, "int8": 1.3, "int4": 1.3},
    LONG: {"int8": 1.5, "int4": 1.5},
    PREFILL: {"fp32": 1.0, "fp16": 1.0, "int8": 1.3, "int4": 1.3},
}
_HEADER = [
    *("weights", "measure", "ours", "tokens/s", "of the limit"),
    *(
        "fastest peer",
        "tokens/s",
        "ratio",
        "target",
        "our size / its size",
        "against the fastest within 10% in size",
    ),
]


def speed(options: Options, model: Model) -> Measure:
    fields = {
        precision: (
            bundles.decoders(options, model, precision),
            [
                *variants.every_peer(model, precision, CONTEXT, options.peers),
                *(variants.ort_genai(model, precision, 256) if "ort" in options.peers else ()),
            ],
        )
        for precision in options.precisions
    }

    def measure() -> Iterator[Result]:
        for precision, (ours, peers) in fields.items():
            machine = limits(options.work)
            field = [*(bundle.contestant() for bundle in ours), *peers]
            rates = _races(options, model, precision, field)
            rows = [
                _row(model, precision, name, found, bundle, peers, machine)
                for bundle in ours
                for name, found in rates.items()
            ]
            engines = "; ".join(f"{bundle.name}: {bundle.engines}" for bundle in ours)
            figures = [
                [c.name, mib(c.weight_bytes), *(figure(r, c.name) for r in rates.values())] for c in field
            ]
            markdown = table(f"{model.label}, {precision} ({engines})", _HEADER, rows) + table(
                "\nEvery contestant, in tokens/s", ["", "weights, MiB", *rates], figures
            )
            sizes = {c.name: c.weight_bytes for c in field}
            raw = {"rates": rates, "weight_bytes": sizes, "limits": dataclasses.asdict(machine)}
            yield Result(f"speed-{model.label}-{precision}", markdown, raw)

    return measure


def other(options: Options, model: Model) -> Measure:
    return speed(dataclasses.replace(options, precisions=("int8",)), model)


def decode_race(
    workers: dict[str, Worker],
    model: Model,
    length: int,
    count: int,
    slices: int,
    rounds: int,
    rivals: Sequence[Sequence[str]] = (),
) -> Rates:
    """Each round continues the last by `count` tokens, and every `slices` rounds a new prompt begins."""

    def play(name: str, index: int) -> float:
        if index % slices == 0:
            workers[name].call("start", model.prompt(length, index), 1, 1 + count * slices)
        return workers[name].call("resume", count)

    return race(workers, play, rounds, rivals, patience=4)


def finalists(options: Options, model: Model, peers: list[EngineVariant]) -> list[EngineVariant]:
    """At int8: the fastest peer after the short prompt, and those that lasted after the long one.

    All of them, if the speed section has never run.
    """
    path = options.work / "results" / f"speed-{model.label}-int8.json"
    rates = json.loads(path.read_text())["figures"]["rates"] if path.exists() else {}
    names = [peer.name for peer in peers]
    if not set(names) <= set(rates.get(LONG, ())):
        return peers
    rounds = max(map(len, rates[LONG].values()))
    winner = fastest(rates[SHORT], names)
    return [peer for peer in peers if peer.name == winner or len(rates[LONG][peer.name]) == rounds]


def _races(options: Options, model: Model, precision: str, field: list[EngineVariant]) -> dict[str, Rates]:
    peers = [c for c in field if not c.ours]
    rivals = [[peer.name for peer in peers], *(_alike(c.weight_bytes, peers) for c in field if c.ours)]
    with started(field) as workers:
        # A second chunk size would decode just as the first does.
        decoders = {name: worker for name, worker in workers.items() if "(chunks of" not in name}
        rates = {SHORT: decode_race(decoders, model, 128, 32, 3, options.rounds, rivals)}
        if precision in _TARGETS[LONG] and model.max_positions >= CONTEXT:
            rates[LONG] = decode_race(decoders, model, 1900, 16, 9, options.rounds, rivals)
        rates[PREFILL] = race(
            workers,
            lambda name, index: workers[name].call("start", model.prompt(512, index), 1, 1)["prefill"],
            options.fewer_rounds(2),
            rivals,
            patience=2,
        )
    return rates


def _alike(weight_bytes: int, peers: list[EngineVariant]) -> list[str]:
    return [peer.name for peer in peers if abs(weight_bytes / peer.weight_bytes - 1) <= 0.1]


def _row(
    model: Model,
    precision: str,
    name: str,
    rates: Rates,
    ours: Bundle,
    peers: list[EngineVariant],
    machine: Limits,
) -> list[object]:
    peers = [peer for peer in peers if peer.name in rates]
    sizes, own = {peer.name: peer.weight_bytes for peer in peers}, rates[ours.name]
    best, alike = fastest(rates, sizes), _alike(ours.weight_bytes(), peers)
    if name == PREFILL:
        limit, basis = 512 * machine.flops / model.prefill_flops(512), "fp32 peak"
    else:
        moved = ours.weight_bytes("decode") + ours.cache_bytes(128 if name == SHORT else 1900)
        limit, basis = machine.bytes_s / moved, "bandwidth"
    if best in alike or not alike:
        similar = "the same" if alike else "no such peer"
    else:
        similar = f"{ratio(own, rates[fastest(rates, alike)])}: {fastest(rates, alike)}"
    return [
        *(
            precision,
            name,
            ours.name,
            figure(rates, ours.name),
            f"{statistics.median(own) / limit:.0%} of {basis}",
        ),
        *(best, figure(rates, best), f"**{ratio(own, rates[best])}**", _TARGETS[name][precision]),
        *(f"{ours.weight_bytes() / sizes[best]:.2f}", similar),
    ]
