"""Eight sequences of unequal length at once, at int8: against one, and against llama.cpp's eight."""

import dataclasses
from collections.abc import Iterator

import bundles
import variants
from models import Model
from options import Options
from race import race, started
from report import Result, fastest, figure, ratio, table

from sections import Measure

_LENGTHS = range(36, 100, 8)
_ALONE = 64  # their mean
_TOKENS = 24


def batch(options: Options, model: Model) -> Measure:
    ours = [bundle.contestant(len(_LENGTHS)) for bundle in bundles.decoders(options, model, "int8")]
    peers = variants.llama(model, "Q8_0", 256, sequences=len(_LENGTHS))
    peers += [
        dataclasses.replace(p, name=f"{p.name[:-1]}, one cache)", settings={**p.settings, "unified": True})
        for p in peers
    ]
    prompts = [model.prompt(length, "batch") for length in _LENGTHS]

    def measure() -> Iterator[Result]:
        with started([*ours, *peers]) as workers:

            def play(name: str, index: int) -> float:
                if name in workers:
                    return workers[name].call("batch", prompts, _TOKENS)
                worker = workers[name.removesuffix(", one sequence")]
                return worker.call("start", model.prompt(_ALONE, index), _TOKENS, _TOKENS)["decode"]

            names, rivals = [*workers, *(f"{c.name}, one sequence" for c in ours)], [p.name for p in peers]
            rates = race(names, play, options.rounds, [rivals])
        best = fastest(rates, rivals)
        rows = [
            [
                c.name,
                f"**{ratio(rates[c.name], rates[f'{c.name}, one sequence'])}**",
                f"**{ratio(rates[c.name], rates[best])}**",
            ]
            for c in ours
        ]
        title = f"{model.label}, int8: decode of eight sequences after {_LENGTHS[0]} to {_LENGTHS[-1]} tokens"
        markdown = table(title, ["", "eight / one (target 2.5)", f"eight / {best} (target 1.0)"], rows)
        markdown += table(
            "\nEvery contestant", ["", "tokens/s in all"], [[n, figure(rates, n)] for n in names]
        )
        yield Result(f"batch-{model.label}", markdown, rates)

    return measure
