"""The data of a lossy compile: the user's text or arrays, built-in text, or random inputs.

sample_text.txt was written by a language model for this purpose. Its people, places and figures are invented.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from tokenizers import Tokenizer

from qplan.build.emit import images
from qplan.build.emit.write import interface
from qplan.build.quantisation import paired_samples
from qplan.build.verify.reference import answerable, eager
from qplan.data.inputs import Axis, Input, axes_of
from qplan.errors import QplanError, first_line
from qplan.passes.model import Model
from qplan.passes.program import Program, byte_size, is_constant, size_at
from qplan.passes.quantise.outliers import unusual_tokens
from qplan.runtime.engines.base import Arrays
from qplan.runtime.errors import BundleError
from qplan.runtime.inputs import feeds

T = TypeVar("T")
_BUILT_IN = Path(__file__).with_name("sample_text.txt")
_SEQUENCE_TOKENS = 256
_ROUND = 6  # of so many cases in a row, one is for the report, and one may be a probe
_MOST_PROBES = 2
_MOST_SEQUENCES, _MOST_CASES, _MOST_CHARACTERS = 48, 96, 2**20
_CALIBRATION_BYTES = 2**28  # for the largest activation of all cases together
_TEXT_INPUTS = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Samples:
    """Cases that the model takes. Nothing that is reported on has had a say in the weights."""

    origin: str
    calibration: Sequence[Arrays]  # empty where the cases are random, and so say nothing of real ones
    probes: Sequence[Arrays]  # for measuring sensitivity
    report: Sequence[Arrays]

    @property
    def real_case(self) -> Arrays | None:
        """A held-out case that is not random, and has two tokens at least if it is a decoder's."""
        cases = self.report if self.calibration else ()
        return next((case for case in cases if "ids" not in case or case["ids"].size > 1), None)


def gather(model: Model, program: Program, file: Path | None, seed: int) -> Samples:
    if file is not None and file.is_dir():
        pictures = images.samples_in(file, model, interface(program), _MOST_CASES)
        return _deal(program, pictures, file.resolve().name, f"{file}")
    if model.encoder:
        return _gather_pairs(model, program, file, seed)
    if file is not None and zipfile.is_zipfile(file):
        return _deal(program, _from_arrays(model, program, file), file.name, f"{file}")
    text = _read_text(file or _BUILT_IN)
    tokenizer = _tokenizer(model, program)
    if tokenizer is not None:
        place, origin = (f"{file}", file.name) if file else (model.place, "built-in, model-written text")
        return _deal(program, _from_text(model, program, tokenizer, text, place), origin, place)
    if file is not None:
        wanted = "input_ids" if model.decoder else ", ".join(spec.name for spec in _taken(program))
        raise QplanError(
            f"{file}: it is text, and the model has no tokenizer for it; give an .npz that holds {wanted},"
            " with a leading axis of samples"
        )
    cases = _random(model, program, seed)
    origin = "random token ids" if model.decoder else "random inputs"
    return Samples(origin, (), cases[:_MOST_PROBES], cases[_MOST_PROBES:])


def _gather_pairs(model: Model, program: Program, file: Path | None, seed: int) -> Samples:
    """The encoder's samples are gathered as if it were the whole model, and each then gets an answer."""
    assert model.encoder and model.decoder and program.source
    name, tokenizer = program.source.name, model.decoder.tokenizer_json
    sounds = paired_samples.heard(model, file) if file and not zipfile.is_zipfile(file) else None
    alone = replace(program, max_context=0)
    if file and sounds:
        found = _deal(alone, [{name: sound} for sound in sounds], file.name, f"{file}")
    else:
        encoder = model.module.get_encoder()
        half = Model(model.place, encoder, lambda given: encoder(**given), read_tokenizer=lambda: tokenizer)
        found = gather(half, alone, file, seed)
    parts = (_spread(found.calibration, paired_samples.MOST_SOURCES), found.probes, found.report)
    return Samples(
        found.origin,
        *([paired_samples.paired(model, program, case[name]) for case in part] for part in parts),
    )


def _deal(program: Program, cases: Sequence[Arrays], origin: str, place: str) -> Samples:
    # A repeated case would be both calibrated and reported on.
    cases = list({b"".join(array.tobytes() for array in case.values()): case for case in cases}.values())
    if len(cases) < 2:
        raise QplanError(
            f"{place}: it gives the model {len(cases)} distinct inputs, and calibration and the quality"
            " report need one each at least; give --samples more"
        )
    probed = range(4, len(cases), _ROUND)[:_MOST_PROBES]
    rest = [case for index, case in enumerate(cases) if index % _ROUND != 1 and index not in probed]
    probes = [cases[index] for index in probed] or rest[:1]
    if program.decoder:
        rest = [{"ids": np.concatenate([case["ids"] for case in rest])}]
    else:
        results = [node for node in program.graph.nodes if node.op != "output" and not is_constant(node)]
        largest = max(size_at(size, program.typical_sizes) for size in set(map(byte_size, results)))
        rest = _spread(rest, max(1, _CALIBRATION_BYTES // largest))
    return Samples(origin, rest, probes, cases[1::_ROUND])


def _taken(program: Program) -> tuple[Input, ...]:
    return (program.source,) if program.source else program.inputs


def _spread(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return stream.read(_MOST_CHARACTERS)
    except OSError as error:
        raise QplanError(f"{file}: {error.strerror}; give --samples a text file or an .npz") from error
    except UnicodeDecodeError as error:
        raise QplanError(f"{file}: it is neither UTF-8 text nor a whole .npz; save it as one") from error


def _tokenizer(model: Model, program: Program) -> Tokenizer | None:
    names = {spec.name for spec in _taken(program) if len(spec.shape) == 2}
    if model.decoder:
        text = model.decoder.tokenizer_json
    elif "input_ids" in names and len(names & {"input_ids", *_TEXT_INPUTS}) == len(_taken(program)):
        text = model.read_tokenizer()
    else:
        return None
    return None if text is None else Tokenizer.from_str(text)


def _from_text(model: Model, program: Program, tokenizer: Tokenizer, text: str, place: str) -> list[Arrays]:
    """Runs of equal length, each between the tokenizer's special tokens."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids, word = tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.encode("a")
    plain = [index for index, special in enumerate(word.special_tokens_mask) if not special]
    before, after = (word.ids[: plain[0]], word.ids[plain[-1] + 1 :]) if plain else ([], [])
    spec = next(spec for spec in _taken(program) if spec.name in ("ids", "input_ids"))
    (batch, _), (shortest, longest) = ((d.low, d.high) if isinstance(d, Axis) else (d, d) for d in spec.shape)
    added = len(before) + len(after)
    length = max(shortest, min(longest, _SEQUENCE_TOKENS, max(2, len(ids) // (_ROUND * batch)) + added))
    own = max(1, length - added)
    starts = _spread(range(0, len(ids) - own + 1, own), _MOST_SEQUENCES * batch)
    rows = np.array([[*before, *ids[start : start + own], *after][:length] for start in starts], np.int64)
    batches = [rows[start : start + batch] for start in range(0, len(rows) - batch + 1, batch)]
    if model.decoder:
        return [_decoder_case(model, row, place) for row in rows]
    extra = [spec.name for spec in program.inputs if spec.name in _TEXT_INPUTS]
    cases = [
        {"input_ids": x, **{name: np.full_like(x, _TEXT_INPUTS[name]) for name in extra}} for x in batches
    ]
    return [_forward_case(model, program, case, place) for case in cases]


def _from_arrays(model: Model, program: Program, file: Path) -> list[Arrays]:
    try:
        with np.load(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive}
    except Exception as error:  # zipfile, zlib and numpy each have their own
        raise QplanError(
            f"{file}: it cannot be read ({first_line(error)}); write it with numpy.savez"
        ) from error
    if model.decoder:
        ids = arrays.pop("input_ids", np.empty(0))
        unpadded = np.array_equal(arrays.pop("attention_mask", np.ones(ids.shape)), np.ones(ids.shape))
        if arrays or not unpadded or ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
            raise QplanError(
                f"{file}: a decoder's samples are input_ids=int64[samples,tokens], without padding, and"
                " nothing else; save them so, or give a text file"
            )
        length = min(ids.shape[1], program.max_context, _SEQUENCE_TOKENS)
        rows = ids[:, : ids.shape[1] // length * length].reshape(-1, length)
        return [_decoder_case(model, row, f"{file}") for row in _spread(list(rows), _MOST_SEQUENCES)]

    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    if len(counts) != 1:
        raise QplanError(
            f"{file}: it must hold {', '.join(map(str, _taken(program)))}, each with the same number of"
            " samples along its first axis; save it again"
        )
    # The axis of samples either stands in for the batch axis, or comes ahead of all the input's own.
    batched = [
        spec
        for spec in _taken(program)
        if spec.name in arrays and arrays[spec.name].ndim == len(spec.shape) > 0
    ]
    first = batched[0].shape[0] if batched else 1
    batch, names = first.low if isinstance(first, Axis) else first, {spec.name for spec in batched}
    cases = [
        {
            name: array[start : start + batch] if name in names else array[start]
            for name, array in arrays.items()
        }
        for start in _spread(range(0, counts.pop() - batch + 1, batch), _MOST_CASES)
    ]
    return [_forward_case(model, program, case, f"{file}") for case in cases]


def _decoder_case(model: Model, row: np.ndarray, place: str) -> Arrays:
    assert model.decoder
    if not 0 <= row.min() <= row.max() < model.decoder.vocabulary:
        raise QplanError(
            f"{place}: token ids run from {row.min()} to {row.max()}, and the model takes 0 to"
            f" {model.decoder.vocabulary - 1}; give --samples ids from the model's own tokenizer"
        )
    return {"ids": row[None].astype(np.int64)}


def _forward_case(model: Model, program: Program, given: Arrays, place: str) -> Arrays:
    try:
        case = feeds.conform(interface(program), given)
    except BundleError as error:
        raise QplanError(f"{place}: in a sample, {error}") from error
    for name, array in case.items():
        if np.isnan(array).any():
            raise QplanError(f"{place}: `{name}` holds NaN; leave those samples out")
    infinite = [f"`{name}`" for name, array in case.items() if np.isinf(array).any()]
    if infinite and not all(map(_is_answer, eager(model, case))):
        raise QplanError(
            f"{place}: {' and '.join(infinite)} holds infinity, and the model's output is then not finite;"
            " leave those samples out"
        )
    return case


def _is_answer(output: np.ndarray) -> bool:
    """An additive mask may leave minus infinity in some places."""
    return output.dtype.kind != "f" or not output.size or bool(np.isfinite(output.max()))


def _random(model: Model, program: Program, seed: int) -> list[Arrays]:
    if model.decoder:
        size = (_MOST_PROBES + 2, 1, min(program.max_context, _SEQUENCE_TOKENS))
        random = np.random.default_rng(seed)
        cases = random.integers(0, model.decoder.vocabulary, size)
        # Chance would seldom draw the few tokens that cause outliers.
        unusual = [token for token in unusual_tokens(program) if token < model.decoder.vocabulary]
        for ids in cases:
            places = random.permutation(size[2] // 2)[: len(unusual)]
            ids[0, places] = unusual[: len(places)]
        return [{"ids": ids} for ids in cases]
    takes = interface(program)
    sizes = {name: axis.at_most(min(axis.typical, 64)) for name, axis in axes_of(_taken(program)).items()}
    seeds = np.random.SeedSequence(seed).generate_state(_MOST_PROBES + 8).tolist()
    return [answerable(model, feeds.sample(takes, sizes, each))[0] for each in seeds]
