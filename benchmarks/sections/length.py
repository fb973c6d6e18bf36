"""How speed holds up at int8: over a long answer, and against the context's length."""

import statistics
from collections.abc import Iterator

import bundles
import variants
from models import Model
from options import Options
from race import Worker, race, started
from report import Result, fastest, figure, ratio, table

from sections import Measure
from sections.speed import CONTEXT, finalists

_PROMPT, _SLICES, _SLICE = 32, 10, 200
_COUNT = 12  # tokens in a round of the sweep


def long(options: Options, model: Model) -> Measure:
    ours = [bundle.contestant() for bundle in bundles.decoders(options, model, "int8")]
    everyone = variants.every_peer(model, "int8", CONTEXT, options.peers)

    def measure() -> Iterator[Result]:
        peers = finalists(options, model, everyone)
        with started([*ours, *peers]) as workers:
            for worker in workers.values():
                worker.call("start", model.prompt(_PROMPT, 0), 1, 1 + _SLICES * _SLICE)
            rates = race(
                workers, lambda name, _: workers[name].call("resume", _SLICE), _SLICES, warm_up=False
            )
        overall = {name: statistics.harmonic_mean(found) for name, found in rates.items()}
        best = max((peer.name for peer in peers), key=overall.__getitem__)
        rows = [
            [
                name,
                *(f"{rate:.1f}" for rate in (overall[name], found[0], found[-1])),
                f"{overall[name] / overall[best]:.2f}",
                ratio(found, rates[best]),
            ]
            for name, found in rates.items()
        ]
        title = f"{model.label}, int8: {_SLICES * _SLICE} generated tokens, in turns of {_SLICE}"
        header = [
            "tokens/s",
            "over all",
            f"first {_SLICE}",
            f"last {_SLICE}",
            "/ the fastest peer",
            "by turn",
        ]
        yield Result(f"long-{model.label}", table(title, header, rows), rates)

    return measure


def context(options: Options, model: Model) -> Measure:
    limit = min(options.max_context or model.max_positions, model.max_positions)
    ours = [bundle.contestant() for bundle in bundles.decoders(options, model, "int8", limit)]
    everyone = variants.every_peer(model, "int8", limit, options.peers)
    sizes = [*(size for size in (512 * 4**power for power in range(8)) if size < limit), limit]
    rounds = min(options.rounds, 8)
    tokens = 1 + _COUNT * (rounds + 1)

    def measure() -> Iterator[Result]:
        peers = finalists(options, model, everyone)
        names, rows, raw = [peer.name for peer in peers], [], {}
        with started([*ours, *peers]) as workers:
            for size in sizes:
                prompt = model.prompt(size - tokens - rounds - 1, 0)  # a chat reads a token as it resumes
                prefill = {n: w.call("start", prompt, 1, tokens)["prefill"] for n, w in workers.items()}
                rates = _decode(workers, rounds)
                best, reader = fastest(rates, names), max(names, key=prefill.__getitem__)
                rows += [
                    [
                        size,
                        c.name,
                        figure(rates, c.name),
                        best,
                        figure(rates, best),
                        f"**{ratio(rates[c.name], rates[best])}**",
                        f"{prefill[c.name]:.0f}",
                        f"{prefill[reader]:.0f}: {reader}",
                    ]
                    for c in ours
                ]
                raw[size] = {"prefill": prefill, "decode": rates}
        title = (
            f"{model.label}, int8, in tokens/s: the last {tokens} tokens of each context, and its one prefill"
        )
        header = [
            "context",
            "",
            "decode",
            "fastest peer",
            "its decode",
            "ratio",
            "prefill",
            "best of these peers",
        ]
        yield Result(f"context-{model.label}", table(title, header, rows), raw)

    return measure


def _decode(workers: dict[str, Worker], rounds: int) -> dict[str, list[float]]:
    return race(workers, lambda name, _: workers[name].call("resume", _COUNT), rounds)
