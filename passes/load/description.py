"""Reads from a transformers module which task it performs, and what it takes and gives."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from qplan.data.inputs import Axis, Input
from qplan.errors import QplanError
from qplan.passes.decoder.rope import rope_switch
from qplan.passes.inputs.texts import OPTIONAL_INPUTS
from qplan.passes.lazy import dense
from qplan.passes.load import encoder_decoder, towers
from qplan.passes.load.generation_config import read_settings
from qplan.passes.load.processors import image_shape
from qplan.passes.load.sentence import Sentence
from qplan.passes.pooling import VECTOR, SentenceModel
from qplan.passes.tasks import CausalLM, Forward, Task
from qplan.passes.tasks.text_model import DEFAULT_LONGEST
from qplan.runtime.inputs.texts import POOLING_MASK

_MOST_SEQUENCES = 32  # in one call of a text encoder, unless --input says otherwise
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len")
_PAIR_HEADS = (
    *("ForSequenceClassification", "ForQuestionAnswering", "ForMultipleChoice"),
    *("ForNextSentencePrediction", "ForPreTraining"),
)


def describe(module: Any, place: str, text_length: int, source: str | None = None) -> Task:
    """The module as a task. `source` is the folder or hub name with its processor's settings, if any."""
    task: Task
    if module.config.is_encoder_decoder:
        task = encoder_decoder.describe(module, place, source)
    elif module.can_generate():
        task = _causal_lm(module, place)
    else:
        task = _forward(module, place, text_length, source)
    reads_text = module.main_input_name == "input_ids" or task.name == CausalLM.name
    return (
        dataclasses.replace(task, towers=towers.found_in(module.config, type(module))) if reads_text else task
    )


def describe_sentence(transformer: Any, sentence: Sentence, place: str, text_length: int) -> Forward:
    """The transformer and its sentence-transformers modules, as one model."""
    config = transformer.config
    if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(transformer.forward).parameters:
        raise QplanError(
            f"{place}: its modules pool an encoder-decoder, {type(transformer).__name__},"
            " which qplan does not do; give a model that is an encoder or a decoder alone"
        )
    config.use_cache = False
    if sentence.verdict_tokens:
        _keep_logits(transformer, sentence.verdict_tokens, place)
    positions = _positions(config) or sentence.longest or DEFAULT_LONGEST
    inputs = _default_inputs(transformer, None, text_length, positions)
    if inputs and not sentence.pools_prompt:
        inputs += (dataclasses.replace(inputs[0], name=POOLING_MASK, fill=OPTIONAL_INPUTS[POOLING_MASK]),)
    module = SentenceModel(transformer, sentence.steps, sentence.size).eval()
    return Forward(
        place,
        module,
        lambda given: module(**given),
        inputs,
        scope_prefix="transformer.",
        towers=towers.found_in(config, type(transformer)),
        reads_pairs=sentence.steps[-1][2] != VECTOR and _has_segments(config),
    )


def _keep_logits(decoder: Any, tokens: Sequence[int], place: str) -> None:
    """Narrows its head to these tokens. The whole vocabulary's logits would cost as much as many blocks."""
    whole = decoder.get_output_embeddings()
    if stray := [token for token in tokens if not 0 <= token < whole.out_features]:
        raise QplanError(
            f"{place}: its LogitScore reads token {stray[0]}, of {whole.out_features}; correct its config"
        )
    head = torch.nn.Linear(whole.in_features, len(tokens), whole.bias is not None, device="meta")
    for name, weight in whole.named_parameters():
        rows = torch.cat([dense(weight[token : token + 1]) for token in tokens])
        setattr(head, name, torch.nn.Parameter(rows.detach(), requires_grad=False))
    decoder.set_output_embeddings(head)


def _forward(module: Any, place: str, text_length: int, source: str | None) -> Forward:
    config, kinds = module.config, type(module).mro()
    return Forward(
        place,
        module,
        lambda given: module(**given),
        _default_inputs(module, source, text_length, _positions(config)),
        scope_prefix=f"{module.base_model_prefix}.",
        reads_pairs=_has_segments(config) and any(kind.__name__.endswith(_PAIR_HEADS) for kind in kinds),
    )


def _causal_lm(module: Any, place: str) -> CausalLM:
    def logits(given: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return module(input_ids=given["ids"], use_cache=False).logits

    # Other implementations drop what they cannot do, such as a soft cap.
    module.config._attn_implementation = "eager"
    module.config._experts_implementation = "eager"  # the others widen every expert of a lazy weight
    settings, positions = module.generation_config, _positions(module.config)
    eos = settings.eos_token_id
    eos_ids = () if eos is None else (eos,) if isinstance(eos, int) else tuple(eos)
    generation, notes = read_settings(settings)
    if (switch := rope_switch(module)) and switch[0] <= (positions or switch[0]):
        positions = switch[0]
        notes.append(switch[1])
    return CausalLM(
        place,
        module,
        logits,
        scope_prefix=f"{module.base_model_prefix}.",
        notes=tuple(notes),
        vocabulary=module.get_input_embeddings().num_embeddings,
        max_positions=positions,
        eos_ids=eos_ids,
        generation=generation,
    )


def _positions(config: Any) -> int | None:
    return next(filter(None, (getattr(config.get_text_config(), key, None) for key in _LENGTH_KEYS)), None)


def _has_segments(config: Any) -> bool:
    """Whether it tells the two texts of a pair apart by their token_type_ids."""
    return (getattr(config, "type_vocab_size", None) or 0) > 1


def _default_inputs(module: Any, source: str | None, length: int, positions: int | None) -> tuple[Input, ...]:
    if module.main_input_name == "input_ids" and positions:
        # Some models number their positions from just after the padding id.
        embeddings = getattr(module.base_model, "embeddings", None)
        longest = positions - (getattr(embeddings, "padding_idx", -1) + 1)
        sizes = (Axis("batch", 1, _MOST_SEQUENCES, 1), Axis("length", 1, longest, min(length, longest)))
        taken = inspect.signature(module.forward).parameters
        optional = [
            Input(name, "int64", sizes, fill) for name, fill in OPTIONAL_INPUTS.items() if name in taken
        ]
        return Input("input_ids", "int64", sizes), *optional
    if module.main_input_name == "pixel_values" and (shape := image_shape(module.config, source)):
        return (Input("pixel_values", "float32", (1, *shape)),)
    return ()
