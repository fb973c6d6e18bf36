"""One int8 bundle with speculation and without: by prompt lookup, and with a smaller model drafting."""

import statistics
from collections.abc import Iterator

import bundles
from models import Model
from options import Options
from race import EngineVariant, started, turns
from report import Result, ratio, table

from sections import Measure

# The passage and the prompts are model-written.
_PASSAGE = (
    "The harbour ferry leaves the north pier at seven each morning. It calls at the lighthouse, the fish "
    "market and the old customs house before it turns for the island. Passengers with bicycles must board"
    " first, and dogs travel free. In winter the last crossing is at four, because the channel has no "
    "lights. Tickets are sold on board, and the crew cannot give change for large notes."
)
_PROMPTS = {  # with the target for each
    "repeat": (f"Repeat this passage word for word.\n\n{_PASSAGE}", 1.5),
    "edit": (f'Copy this passage exactly, but replace "ferry" with "boat".\n\n{_PASSAGE}', 1.5),
    "explain": ("Explain why the sky is blue.", 0.95),
    "story": ("Write a short story about a lost key.", 0.95),
}
_TOKENS = 160  # at most
_HEADER = ["", "prompt", "new tokens", "tokens/s without", "decode, with / without", "target"]


def speculation(options: Options, model: Model) -> Measure:
    """The first model drafts for each of the others."""
    drafts = {"prompt lookup": None}
    if model != options.models[0]:
        drafts[f"{options.models[0].label} drafting"] = options.models[0]
    field = {
        f"{bundle.name}, {way}": bundle.contestant()
        for way, draft in drafts.items()
        for bundle in bundles.decoders(options, model, "int8", draft=draft)
    }

    def measure() -> Iterator[Result]:
        raw = {name: _rounds(contestant, options.fewer_rounds(3)) for name, contestant in field.items()}
        rows = [
            [name, kind, *_cells(rounds, _PROMPTS[kind][1])]
            for name, kinds in raw.items()
            for kind, rounds in kinds.items()
        ]
        header = [*_HEADER, "whole request, with / without", "drafts accepted", "rounds with the same tokens"]
        yield Result(f"speculation-{model.label}", table(f"{model.label}, int8, greedy", header, rows), raw)

    return measure


def _rounds(contestant: EngineVariant, rounds: int) -> dict[str, list[dict[str, dict]]]:
    with started([contestant]) as workers:
        worker = workers[contestant.name]
        worker.call("answer", _PROMPTS["repeat"][0], 16, True)  # warms up
        return {
            kind: [
                turns(
                    ("with", "without"),
                    i,
                    lambda way, _, t=text: worker.call("answer", t, _TOKENS, way == "with"),
                )
                for i in range(rounds)
            ]
            for kind, (text, _) in _PROMPTS.items()
        }


def _cells(rounds: list[dict[str, dict]], target: float) -> list[object]:
    sides = [[result[way] for result in rounds] for way in ("with", "without")]
    decode = [[(len(r["ids"]) - 1) / (r["seconds"] - r["first_token_s"]) for r in side] for side in sides]
    whole = [[len(r["ids"]) / r["seconds"] for r in side] for side in sides]
    accepted, drafted = (sum(r[key] for r in sides[0]) for key in ("accepted", "drafted"))
    sources = ", ".join(sorted({source for r in sides[0] for source in r["sources"]}))
    same = sum(result["with"]["ids"] == result["without"]["ids"] for result in rounds)
    return [
        *(len(sides[1][0]["ids"]), f"{statistics.median(decode[1]):.1f}", f"**{ratio(*decode)}**", target),
        *(ratio(*whole), f"{accepted} of {drafted} ({sources or 'none'})", f"{same} of {len(rounds)}"),
    ]
