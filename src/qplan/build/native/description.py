"""Writes `native/model.bin`: all that the C library must know of a model, with names resolved to indices.

`templates/native/description.c` reads it, in this order. Nothing of a model is ever written into C source.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from qplan.runtime.check import KNOWN_ANSWER
from qplan.runtime.format.manifest import File, InputEntry, Manifest, StageEntry
from qplan.runtime.format.phases import DECODE, FORWARD
from qplan.runtime.format.state import ConvState
from qplan.runtime.generation.settings import GenerationSettings
from qplan.runtime.inputs.feeds import describe_inputs
from qplan.runtime.inputs.texts import SEGMENTS

# In the order of qplan_dtype.
DTYPES = (
    *("float32", "float16", "float64", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "bool"),
)
_FORMAT = "qplan-native 1\n"
_NONE, _NO_ID = -1, -(2**63)
_DECODER_VALUES = ("in.ids", "in.positions", "in.rows")
# Tokens in a pass, where its width changes no result. Scratch memory grows with it, and speed no longer does.
_CHUNK = 384
_REFUSED = {"nan": 1, "inf": 2, "-inf": 4}

# A tuple is a record's fields one after another, and a list is preceded by its length.
Item = int | float | str | tuple["Item", ...] | list["Item"]


class _Indices(dict[str, int]):
    """Numbers each name as it is first used."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))


def describe(contents: Manifest, texts_file: str | None, listed: Callable[[str], File]) -> bytes:
    """`listed` gives the size and hash of a file, by its name in the bundle."""
    stages = {stage.name: stage for stage in contents.stages}
    route = [stages[name] for name in contents.phases[DECODE if contents.decoder else FORWARD]]
    files = _Indices()
    values = _Indices({name: index for index, name in enumerate(_DECODER_VALUES)})
    dtypes = {tensor.name: DTYPES.index(tensor.dtype) for stage in route for tensor in stage.outputs}
    model: Item = (
        _each(str, dict.fromkeys(stage.device for stage in route)),
        [(axis.low, axis.high, axis.step, axis.typical) for axis in contents.axes.values()],
        [_input(spec, contents, values) for spec in contents.inputs],
        describe_inputs(contents),
        _segments(contents),
        [(name, values[f"out.{name}"], dtypes[f"out.{name}"], "") for name in contents.outputs],
        [_stage(stage, files, values) for stage in route],
        _decoder(contents, files[texts_file] if texts_file else _NONE),
    )
    known_answer = files[KNOWN_ANSWER]
    listing: list[Item] = [(name, (file := listed(name)).bytes, file.sha256) for name in files]
    body = _encoded((_FORMAT, listing, known_answer, len(values), model))
    return body + hashlib.sha256(body).digest()


def _input(spec: InputEntry, contents: Manifest, values: Mapping[str, int]) -> Item:
    axes = list(contents.axes)
    return (
        spec.name,
        values[f"in.{spec.name}"],
        DTYPES.index(spec.dtype),
        [size if isinstance(size, int) else ~axes.index(size) for size in spec.shape],
        spec.fill is not None,
        spec.fill or 0,
        spec.limit or 0,
        sum(_REFUSED[special] for special in contents.refuses.get(spec.name, ())),
    )


def _segments(contents: Manifest) -> Item:
    names, text = [spec.name for spec in contents.inputs], contents.text
    inputs = (SEGMENTS, "input_ids", "attention_mask")
    ids = (text.separator_id, text.pad_id) if text else (None, None)
    return (
        *(names.index(name) if text and name in names else _NONE for name in inputs),
        *(_NO_ID if number is None else number for number in ids),
    )


def _stage(stage: StageEntry, files: Mapping[str, int], values: Mapping[str, int]) -> Item:
    options, home = stage.options, stage.file.rpartition("/")[0]
    checks = options.get("checks", {})
    return (
        stage.place,
        stage.threads or 0,
        options["arithmetic"] == "fp16",
        [
            (files[f"{home}/{lib['file']}"], lib["machine"], [*lib["cpu_flags"]])
            for lib in options["libraries"]
        ],
        [values[tensor.name] for tensor in stage.inputs],
        [(t.name, values[t.name], DTYPES.index(t.dtype), checks.get(t.name, "")) for t in stage.outputs],
        [np.dtype(dtype).itemsize * math.prod(shape) for cache in options["caches"] for dtype, shape in cache]
        + [spec.live_bytes for spec in stage.recurrent_states],
        [files[f"{home}/{weight['file']}"] for weight in options["weights"]],
        [(spec.width, spec.most_rows, [*spec.lags]) for spec in stage.caches if isinstance(spec, ConvState)],
    )


def _decoder(contents: Manifest, texts_file: int) -> Item:
    if not (decoder := contents.decoder):
        return 0
    # The library keeps no snapshots, so a recurrence only goes on from its end.
    rewind = 0 if any(stage.recurrent_states for stage in contents.stages) else contents.rewind
    return (
        decoder.vocabulary,
        decoder.max_context,
        min(decoder.prefill_chunk, _CHUNK) if decoder.speculation else decoder.prefill_chunk,
        decoder.prompt_tokens,
        decoder.new_tokens,
        _NONE if rewind is None else rewind,
        [*decoder.eos_ids],
        texts_file,
        _settings(GenerationSettings.of(decoder), decoder.vocabulary),
    )


def _settings(settings: GenerationSettings, vocabulary: int) -> Item:
    return (
        [([*words[:-1], words[-1] % vocabulary], float(bias)) for words, bias in settings.sequence_bias],
        float(settings.repetition_penalty),
        int(settings.no_repeat_ngram_size),
        [_each(int, words) for words in settings.bad_words_ids],
        int(settings.min_length),
        int(settings.min_new_tokens),
        _each(int, settings.suppress_tokens),
        _each(int, settings.begin_suppress_tokens),
        int(settings.max_new_tokens or 0),
        _each(str, settings.stop_strings),
        int(settings.top_k or 0),
        float(settings.top_p or 1),
        float(settings.min_p or 0),
    )


def _each(kind: Callable[..., Item], items: Iterable[object]) -> list[Item]:
    """A generation config is a user's JSON, and the reader goes by position, so each type must be exact."""
    return [kind(item) for item in items]


def _encoded(item: Item) -> bytes:
    if isinstance(item, str):
        text = item.encode(errors="replace")
        text += bytes(8 - len(text) % 8)
        return _encoded(len(text)) + text
    if isinstance(item, tuple | list):
        return b"".join(map(_encoded, [len(item), *item] if isinstance(item, list) else item))
    if isinstance(item, float):
        return struct.pack("<d", item)
    return struct.pack("<q", min(item, 2**63 - 1))
