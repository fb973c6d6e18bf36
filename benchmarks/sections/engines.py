"""At fp32: each back end against its own peer, and a three-stage split against no split."""

import statistics
from collections.abc import Iterator

import bundles
import variants
from bundles import Bundle
from models import Model
from options import Options
from race import Rates, started, turns
from report import Result, fastest, figure, ratio, table
from shell import HERE

from sections import Measure

_ALONE = ("ort", "ov", "tvm")
# With the same boundaries, these give each back end every layer once: the work of the three unsplit bundles.
_ROTATIONS = ("ort,ov,tvm", "ov,tvm,ort", "tvm,ort,ov")
_PHASES = ("prefill", "decode")
_LENGTHS, _TOKENS = (128, 512), 24


def engines(options: Options, model: Model) -> Measure:
    ours: dict[str, Bundle] = {}
    for name in (*_ALONE, *_ROTATIONS):
        split = _with_boundaries_of(ours[_ROTATIONS[0]], name) if name in _ROTATIONS[1:] else name
        arguments = ["--target", HERE.parent / "examples/three-engines.yaml", "--split", split]
        ours[name] = Bundle(f"qplan {name}", bundles.compiled(options, model, f"split-{name}", *arguments))
    field = [bundle.contestant() for bundle in ours.values()]
    field += [
        *variants.ort_genai(model, "fp32"),
        *variants.ov_genai(model, "fp32", [("paged", "f32"), ("stateful", "f32")]),
    ]

    def measure() -> Iterator[Result]:
        with started(field) as workers:
            for length in _LENGTHS:

                def play(name: str, index: int, length: int = length) -> dict:
                    return workers[name].call("start", model.prompt(length, index), _TOKENS, _TOKENS)

                count = options.rounds if length == _LENGTHS[0] else options.fewer_rounds(2)
                rounds = [turns(workers, index, play) for index in range(count + 1)][1:]  # one warms up
                title = f"{model.label}, fp32 weights and cache, {length} prompt tokens"
                yield Result(f"engines-{model.label}-{length}", _tables(title, list(workers), rounds), rounds)

    return measure


def _with_boundaries_of(bundle: Bundle, devices: str) -> str:
    counts = [stage["layers"][1] - stage["layers"][0] for stage in bundle.manifest["plan"]["decode"]]
    return ",".join(f"{device}:{count}" for device, count in zip(devices.split(","), counts, strict=True))


def _tables(title: str, names: list[str], rounds: list[dict[str, dict]]) -> str:
    phases = [{name: [result[name][phase] for result in rounds] for name in names} for phase in _PHASES]
    columns = [_ratios(rates) for rates in phases]
    ratios = [[label, *(column[label] for column in columns)] for label in columns[0]]
    figures = [
        [
            name,
            *(figure(rates, name) for rates in phases),
            f"{sum(result[name]['ids'] == result['qplan ort']['ids'] for result in rounds)} of {len(rounds)}",
        ]
        for name in names
    ]
    header = ["", *_PHASES, "rounds with the tokens of qplan ort"]
    return table(title, ["ratio", *_PHASES], ratios) + table(
        "\nEvery contestant, in tokens/s", header, figures
    )


def _ratios(rates: Rates) -> dict[str, str]:
    def best(*prefixes: str) -> list[float]:
        return rates[fastest(rates, [name for name in rates if name.startswith(prefixes)])]

    def mean(*splits: str) -> list[float]:
        each_round = zip(*(rates[f"qplan {split}"] for split in splits), strict=True)
        return list(map(statistics.harmonic_mean, each_round))

    return {
        "ONNX / onnxruntime-genai": ratio(mean("ort"), best("onnxruntime")),
        "OpenVINO / OpenVINO GenAI": ratio(mean("ov"), best("OpenVINO")),
        "TVM / the faster of the two": ratio(mean("tvm"), best("onnxruntime", "OpenVINO")),
        "three stages, each rotation / unsplit": ratio(mean(*_ROTATIONS), mean(*_ALONE)),
        f"three stages, {_ROTATIONS[0]} only / unsplit": ratio(mean(_ROTATIONS[0]), mean(*_ALONE)),
    }
