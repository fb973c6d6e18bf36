"""Races a decoder's bundles against the peers' best files and settings, as Markdown tables.

The peers' files have the first bundle's precision. At int4 there are several, made with an importance matrix
from qplan's own sample text. Each peer's settings are first raced on one file, and its fastest are kept.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import variants
from bundles import Bundle
from models import Model
from race import EngineVariant, Rates, race, started
from report import MIB, fastest, mib, ratio, spread, table
from sections import quality
from sections.machine import reading
from sections.speed import CONTEXT, decode_race
from shell import BenchmarkError, note

# The first is the one that the settings are tried on.
FILES = {"int4": ("Q4_K_M", "Q4_0", "IQ4_XS", "Q5_K_M"), "int8": ("Q8_0",), "fp16": ("F16",)}
MEASURES = {
    "short": ("decode after 128", 128),
    "long": ("decode after 1900", 1900),
    "prefill": ("prefill", 512),
}
_TRIAL_ROUNDS = 2


def quality_table(
    model: Model, ours: Sequence[Bundle], kinds: Sequence[str], given: argparse.Namespace
) -> str:
    field = [*(bundle.contestant() for bundle in ours), *(quality.llama(model, kind) for kind in kinds)]
    windows = quality.reference(model, given.text, given.windows)
    scores = {
        c.name: quality.score(c, windows) if c.ours else quality.kept_score(model, c, windows) for c in field
    }
    points = {c.name: (c.weight_bytes / MIB, statistics.mean(scores[c.name]["kl"])) for c in field}
    if given.chart:
        import chart

        sides = {"qplan": field[: len(ours)], "llama.cpp, with an importance matrix": field[len(ours) :]}
        series = {
            side: {c.name.split(" ", 1)[1]: points[c.name] for c in part} for side, part in sides.items()
        }
        chart.draw(given.chart, model.label, series)
    rows = [
        [name, f"{size:.0f}", f"{kl:.4f}", f"{statistics.mean(scores[name]['top1']):.1%}"]
        for name, (size, kl) in points.items()
    ]
    title = f"{model.label}: {given.windows} windows of {quality.TOKENS} tokens from {given.text.name}"
    return table(title, ["", "MiB", "KL", "top-1"], rows)


def rates_of(model: Model, field: Sequence[EngineVariant], measure: str, rounds: int) -> Rates:
    length = MEASURES[measure][1]
    with started(field) as workers:
        if measure != "prefill":
            return decode_race(workers, model, length, 16, 9, rounds)
        return race(
            workers,
            lambda name, at: workers[name].call("start", model.prompt(length, at), 1, 1)["prefill"],
            rounds,
        )


def finalists(model: Model, precision: str, measure: str, given: argparse.Namespace) -> list[EngineVariant]:
    """Each peer at its fastest settings, with each of its files."""
    kinds = given.files or FILES[precision]
    peers: Mapping[str, list[list[EngineVariant]]] = {
        name: [variants.of_peer(name, model, precision, kind, CONTEXT, given.ik_llama_bench) for kind in own]
        for name in given.peers
        for own in [kinds if name in ("llama", "ik") else kinds[:1]]
    }
    found = []
    for name, (tried, *others) in peers.items():
        if not tried:
            continue

        def trial(path: Path, tried: list[EngineVariant] = tried) -> None:
            path.write_text(json.dumps(rates_of(model, tried, measure, _TRIAL_ROUNDS)))

        rates = json.loads(model.made(f"trial-{name}-{kinds[0]}-{measure}.json", trial).read_text())
        place = [each.name for each in tried].index(fastest(rates, rates))
        found += [settings[place] for settings in (tried, *others)]
    return found


def speed_table(
    model: Model, ours: Sequence[Bundle], precision: str, measure: str, given: argparse.Namespace
) -> str:
    field = [*(bundle.contestant() for bundle in ours), *finalists(model, precision, measure, given)]
    label, length = MEASURES[measure]
    if measure != "prefill":
        field.append(reading(model.work, ours[0].weight_bytes("decode") + ours[0].cache_bytes(length)))
    rates = rates_of(model, field, measure, given.rounds)
    return results_table(f"{model.label}, {precision}: {label}", field, rates)


def results_table(title: str, field: Sequence[EngineVariant], rates: Rates) -> str:
    own = rates[field[0].name]
    rows = [[c.name, mib(c.weight_bytes), spread(rates[c.name], 1), ratio(own, rates[c.name])] for c in field]
    return table(title, ["", "MiB", "tokens/s", f"{field[0].name} over it"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE", help="compiled from that model")
    parser.add_argument(
        "--work", type=Path, required=True, help="keeps the peers, their files and their trials"
    )
    parser.add_argument("--ik-llama-bench", type=Path, metavar="PROGRAM", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--peers", nargs="+", choices=variants.EVERY_PEER, default=variants.EVERY_PEER)
    parser.add_argument("--files", nargs="+", metavar="TYPE", help="of GGUF, such as Q4_K_M")
    parser.add_argument("--measures", nargs="*", choices=MEASURES, default=MEASURES)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--text", type=Path, help="to measure the KL divergence on")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--chart", type=Path, metavar="SVG", help="of KL against bytes; it needs matplotlib")
    given = parser.parse_args()
    if given.measures and "ik" in given.peers and not given.ik_llama_bench:
        parser.error("give --ik-llama-bench, or leave ik out of --peers")
    model = Model(given.model, given.work.resolve())
    ours = [Bundle(f"qplan {path.name}", path.resolve()) for path in given.bundles]
    precision = ours[0].manifest["workload"]["weights"].replace("bf16", "fp16")
    if precision not in FILES:
        parser.error(f"{given.bundles[0]} has {precision} weights; compile it with --weights")
    if given.text:
        print(quality_table(model, ours, given.files or FILES[precision], given), flush=True)
    for measure in given.measures:
        note(f"racing {MEASURES[measure][0]}")
        print(speed_table(model, ours, precision, measure, given), flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
