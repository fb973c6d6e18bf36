"""Verifies a vision-language model on a prompt with images: its tower, then its decoder on the results."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qplan.build.verify.compare import blaming, compare
from qplan.build.verify.logits import Expected, LogitsRow
from qplan.build.verify.reference import WIDEST_TOLERANCE, Reference, Tolerance
from qplan.build.verify.runner import Loaded
from qplan.data.summary import Verification
from qplan.errors import TraceError, first_line
from qplan.passes.program import Program
from qplan.passes.tasks import VisionLM
from qplan.passes.tasks.vision_lm import Seen
from qplan.passes.vision.refusal import refusal
from qplan.runtime.check import TOLERANCE, extend_known_answer, largest, thinned
from qplan.runtime.engines import Chunk
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.image_tokens import ImageTokens, input_shapes, piece_end, with_images
from qplan.runtime.format.phases import DECODE, PREFILL
from qplan.runtime.format.token_inputs import token_inputs
from qplan.runtime.format.vision import FEATURES, PatchedImage, VisionEntry
from qplan.runtime.inputs import pictures, tiles
from qplan.runtime.tasks.vision_lm import KNOWN_TILE

_GRIDS = ((1, 1), (3, 5), (9, 7))  # of tokens, where tiles differ. The last has more patches than a segment
_SECOND_TILE_PIXELS = 256**2  # a larger tile takes long, and is not run twice
_TEXT_TOKENS, _SINGLE_TOKENS, _PIECE_TOKENS = 8, 3, 24


@dataclass(frozen=True)
class ImageCase:
    """One prompt, and the model's own answer. It serves every plan of a bundle."""

    ids: list[int]
    pixels: list[np.ndarray]  # each tile's
    seen: Seen

    @staticmethod
    def of(task: VisionLM, program: Program) -> "ImageCase":
        """As many tiles as the context has room for, with random text around each."""
        vision, random = task.vision, np.random.default_rng(0)
        words = np.delete(np.arange(task.vocabulary), vision.token_id)
        ids, pixels = random.choice(words, 1).tolist(), list[np.ndarray]()
        for seed, size in enumerate(_tile_sizes(vision)):
            rows, columns = tiles.token_grid(vision, tile := np.asarray(pictures.made_up(*size, seed)))
            if rows * columns <= min(vision.tile_tokens, program.max_context - len(ids) - 1):
                ids += [vision.token_id] * (rows * columns) + random.choice(words, _TEXT_TOKENS).tolist()
                pixels.append(tile)
        ids = ids[: program.max_context]
        try:
            return ImageCase(ids, pixels, task.see(ids, pixels))
        except Exception as error:  # the model's code may raise anything
            cause = f"{type(task.module).__name__} fails on the runner's tiles ({first_line(error)})"
            raise refusal(task.place, cause) from error


def _tile_sizes(vision: VisionEntry) -> list[tuple[int, int]]:
    if isinstance(tiling := vision.tiling, PatchedImage):
        cell = tiling.patch * tiling.merge
        return [(rows * cell, columns * cell) for rows, columns in _GRIDS]
    height, width = tiles.tile_size(tiling)
    return [(height, width)] * (1 + (height * width <= _SECOND_TILE_PIXELS))


def verify_images(
    case: ImageCase, tower: Reference, decoder: Reference, pipeline: Loaded, folder: Path, text: Verification
) -> Verification:
    """Adds to `text`, the verification of the decoder on tokens alone, and to the known answer."""
    task = decoder.model
    assert isinstance(task, VisionLM)
    tokens = pictures.image_tokens(task.vision, case.ids, case.pixels)
    own = list(dict.fromkeys(token.tile for token in tokens.values()))
    answers = np.split(case.seen.features, np.cumsum([tile.tokens for tile in own[:-1]], dtype=int))
    cases = [(tile.inputs(), [answer]) for tile, answer in zip(own, answers, strict=True)]
    for tile, answer in zip(own, answers, strict=True):
        tile.take({FEATURES: answer})
    arrays = {
        "ids": np.array([case.ids]),
        **token_inputs(input_shapes(task.vision), with_images(case.ids, 0, tokens)),
    }

    try:
        with blaming(tower, cases):
            expected, tolerances = tower.expect(cases)
            limit, found = tolerances[FEATURES], [pipeline.forward(inputs)[FEATURES] for inputs, _ in cases]
            due = np.concatenate([each[FEATURES] for each in expected])
            results = [
                (compare(tower, np.concatenate(found), due, limit, "an image's features"), limit.largest)
            ]
        # Rounding in the tower is judged already, and is no part of the decoder's allowance.
        pipeline.show(case.ids, case.pixels, answers if tower.quantised else found)
        results.append(_judged(decoder, arrays, case.seen.logits, _stepped(pipeline, case.ids, tokens)))
    except TraceError as error:
        cause = f"{type(task.module).__name__} makes or uses an image's features in a way of its own"
        detail = str(error).removeprefix(f"{task.place}: ").partition(", so no bundle")[0]
        raise refusal(task.place, f"{cause} ({detail})") from error
    pipeline.show([], [], [])

    answer = expected[0][FEATURES]
    allowed = min(WIDEST_TOLERANCE, limit.largest * largest(due) / largest(thinned(answer)))
    extend_known_answer(folder, {KNOWN_TILE: case.pixels[0]}, {FEATURES: answer}, {FEATURES: allowed})
    checked = f"{text.checked}, and a prompt with {len(own)} image {'tiles' if own[1:] else 'tile'}"
    if tower.program.quantised:
        lost = np.linalg.norm(due - case.seen.features) / np.linalg.norm(case.seen.features)
        checked += f" (the tower's stored weights move its features by {lost:.1%})"
    worst, tolerance = max([*results, (text.error or 0, text.tolerance)], key=lambda each: each[0] / each[1])
    return replace(text, checked=checked, error=worst, tolerance=tolerance)


def _stepped(pipeline: Loaded, ids: list[int], tokens: ImageTokens) -> list[LogitsRow]:
    """In pieces, which part an image where they may; and then token by token, beside a sequence of text."""
    singles, start, rows = max(max(tokens) + 1, len(ids) - _SINGLE_TOKENS), 0, []
    while start < singles:
        stop = min(start + _PIECE_TOKENS, singles)
        stop = piece_end(start, stop, tokens.get(stop - 1))
        logits = pipeline.step(ids[start:stop], [Chunk(0, start, stop - start, stop - start)], PREFILL)
        rows += [LogitsRow(0, at, "a prefill with an image", row) for at, row in enumerate(logits, start)]
        start = stop
    pipeline.step(ids[:1], [Chunk(1, 0, 1)], PREFILL)
    for at in range(singles, len(ids)):
        logits = pipeline.step([ids[at], ids[0]], [Chunk(0, at, 1), Chunk(1, 1 + at - singles, 1)], DECODE)
        rows.append(LogitsRow(0, at, "a decode step after an image", logits[0]))
    return rows


def _judged(
    reference: Reference, arrays: Arrays, logits: np.ndarray, rows: list[LogitsRow]
) -> tuple[float, float]:
    """The error and its limit. Raises if it is over."""
    cases = [(arrays, [logits[None]])]
    if reference.quantised:
        reference.check_graph(cases)
        verdict = Expected(reference, [arrays], "a prompt with images").judge(rows)
        return verdict.error, verdict.limit
    with blaming(reference, cases):
        found = np.stack([row.logits for row in rows])
        return compare(reference, found, logits, Tolerance(), "the logits of a prompt with images"), TOLERANCE
