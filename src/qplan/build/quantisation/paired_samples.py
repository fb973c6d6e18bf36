"""The data of an encoder-decoder's lossy compile: sources, each with an answer for the decoder to read."""

from pathlib import Path

import numpy as np
import torch

from qplan.build.emit import seq2seq
from qplan.errors import QplanError
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.passes.quiet import quiet
from qplan.runtime.engines.base import Arrays
from qplan.runtime.errors import BundleError
from qplan.runtime.inputs import audio

MOST_SOURCES = 24
_ANSWER_TOKENS = 64


def heard(model: Model, file: Path) -> list[np.ndarray] | None:
    """The features of a recording, in pieces as long as the model hears. None if it does not."""
    if (hearing := seq2seq.hearing(model)) is None:
        return None
    form, filters = hearing
    try:
        samples = audio.read(file, form.rate, MOST_SOURCES * form.samples, truncate=True)
    except BundleError as error:
        raise QplanError(str(error)) from error
    starts = range(0, len(samples), form.samples)
    return [audio.features(samples[start : start + form.samples], form, filters) for start in starts]


def paired(model: Model, program: Program, source: np.ndarray) -> Arrays:
    """Text is its own answer, as a model may have little to say to a passage. Any other gets the model's."""
    from transformers import GenerationMixin

    assert model.encoder and model.decoder
    start = model.encoder.opening["start_id"]
    if model.encoder.reads_text:
        ids = np.insert(source % model.decoder.vocabulary, 0, start, 1)
    else:
        given = {model.inputs[0].name: torch.tensor(source), "decoder_input_ids": torch.tensor([[start]])}
        plain = {"do_sample": False, "num_beams": 1, "suppress_tokens": [], "return_dict_in_generate": False}
        count = min(_ANSWER_TOKENS, program.max_context - 1)
        with quiet():
            ids = GenerationMixin.generate(model.module, **given, **plain, max_new_tokens=count).numpy()
    return {"ids": ids[:, : program.max_context], "source": source}
