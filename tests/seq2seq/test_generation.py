"""Encoder-decoders against eager PyTorch and against transformers' own `generate`."""

import json

import numpy as np
import pytest
import soundfile
import torch
from encoder_decoders import EOS, LANGUAGES, POSITIONS, RATE, START, VOCABULARY, build, extractor, sound
from harness import DEVICES, assert_close, before_each, engines_of, executor_of, run_apart

from qplan.runtime import Bundle, BundleError, Sampling, Speech
from qplan.runtime.engines import Chunk
from qplan.runtime.generation.forced_tokens import ForcedTokens

# Each half is cut, and the middle engine holds a part of both.
WAYS = [*DEVICES.values(), "tvm:2,ov:7,ort"]


def text(length):
    return np.random.default_rng(length).integers(2, VOCABULARY, length).tolist()


def arrays_for(prompt):
    if isinstance(prompt, Speech):
        return dict(extractor()(prompt.sound, sampling_rate=RATE, return_tensors="pt"))
    return {"input_ids": torch.tensor([prompt])}


def answer_together(run, sources, count):
    """In one batch, so that each answer must find its own source."""
    bundle, options = run.load(), {"max_new_tokens": count, "ignore_eos": True, "keep_logits": True}
    prompts = [each if isinstance(each, list) else run.Speech(each) for each in sources]
    answers = [bundle.answers(prompt, **options)[0] for prompt in prompts]
    batch = bundle.batch(len(answers))
    batch.add(answers)
    while batch:
        batch.step()
    return [([*each.request.prompt, *each.ids[:-1]], each.completion([]).logits) for each in answers]


def assert_every_step(folder, module, prompts, count):
    sources = [each.sound if isinstance(each, Speech) else each for each in prompts]
    for prompt, (ids, found) in zip(prompts, run_apart(folder, answer_together, sources, count), strict=True):
        with torch.no_grad():
            expected = module(**arrays_for(prompt), decoder_input_ids=torch.tensor([ids])).logits
        assert_close(found, expected[0, -count:].numpy(), 2e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_every_step_matches_on_each_back_end_and_split(name, way, pair_bundle):
    """Sources and answers pass the 32 tokens at which T5's buckets end."""
    prompts = [text(1), text(70), text(9)] if name == "t5" else [Speech(sound(1)), Speech(sound(0.3, 1))]
    assert_every_step(pair_bundle(name, way), build(name), prompts, 40)


def test_bart_matches_unaided(pair_bundle):
    assert_every_step(pair_bundle("bart"), build("bart"), [text(3), text(POSITIONS)], 12)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_text_is_generated_as_transformers_does(name, pair_bundle):
    """BART's config forces the first and the last token, and sets the lengths."""
    bundle, module = Bundle(pair_bundle(name)), build(name)
    options = {"max_new_tokens": 20} if name == "t5" else {}
    for prompt in (text(5), text(31)):
        expected = module.generate(**arrays_for(prompt), **options)[0, 1:].tolist()
        assert bundle.generate(prompt, **options).ids == expected
    if name == "bart":
        assert (expected[0], expected[-1]) == (0, EOS)
        assert bundle.generate(prompt, generation_config=False).ids[0] != 0


def test_a_forced_first_token_delays_the_suppressed_ones():
    settings = ForcedTokens(begin_suppress_tokens=[2], first_id=1)
    logits = np.array([0, 1, 2], np.float32)
    assert [settings.adjust(logits, [0], [1] * done, ()).argmax() for done in range(3)] == [1, 1, 2]


@pytest.mark.parametrize(
    "choice",
    [{}, {"language": "German"}, {"task": "translate"}, {"language": "fr", "task": "translate"}],
    ids=str,
)
def test_speech_opens_and_is_suppressed_as_transformers_does(choice, pair_bundle):
    bundle, module, detected = Bundle(pair_bundle("whisper")), build("whisper"), set()
    for seed in range(3):
        speech = Speech(sound(1 - seed / 3, seed), **choice)
        expected = module.generate(
            **arrays_for(speech), **choice, return_dict_in_generate=True, force_unique_generate_call=True
        ).sequences[0]
        (answer,) = bundle.answers(speech)
        batch = bundle.batch(1)
        batch.add([answer])
        while batch:
            batch.step()
        assert [*answer.request.prompt, *answer.ids] == expected.tolist()
        detected.add(answer.request.prompt[1])
    assert detected != {min(LANGUAGES.values())}  # which stands in until the language is detected


def test_samples_share_one_run_of_the_encoder(pair_bundle, monkeypatch):
    bundle, runs = Bundle(pair_bundle("t5"), slots=3), []
    (encoder,) = engines_of(bundle, "encode")
    before_each(monkeypatch, encoder, "step", runs.append)
    options = {"max_new_tokens": 6, "ignore_eos": True, "keep_logits": True}
    results = bundle.generate_batch([text(8)], 3, sampling=Sampling(2.0, seed=0), **options)
    assert len(runs) == 1
    assert len({tuple(result.ids) for result in results}) == 3
    given = {"input_ids": [text(8)] * 3, "decoder_input_ids": [[0, *each.ids[:-1]] for each in results]}
    with torch.no_grad():
        expected = build("t5")(**{name: torch.tensor(ids) for name, ids in given.items()}).logits.numpy()
    assert_close(np.stack([result.logits for result in results]), expected, 2e-4)
    assert_close(bundle.infer(given)["logits"], expected, 2e-4)


def test_a_slot_with_no_source_does_not_decode(pair_bundle):
    with pytest.raises(BundleError, match="the encoder has not run for slot 0"):
        executor_of(Bundle(pair_bundle("whisper"))).step([START], [Chunk(0, 0, 1)])


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_the_known_answer_goes_through_the_encoder(name, pair_bundle):
    folder = pair_bundle(name, WAYS[-1])
    assert "gives PyTorch's answer" in list(Bundle(folder).check())[-1]
    assert (
        "inputs through the encoder"
        in json.loads((folder / "manifest.json").read_text())["verification"]["checked"]
    )


def test_a_source_of_one_size_runs_on_static_shapes(pair_folder, compile_once, tmp_path):
    target = tmp_path / "npu.yaml"
    figures = "peak_flops: 1 TFLOPS, bandwidth: 10 GB/s, memory: 4 GiB, static_shapes: true"
    target.write_text(f"devices:\n  npu: {{backend: openvino, kind: npu, runs_on: CPU, {figures}}}")
    folder = compile_once(pair_folder("whisper"), "npu", target=target)
    assert_every_step(folder, build("whisper"), [Speech(sound(1)), Speech(sound(0.3, 1))], 12)


def test_a_recording_calibrates_a_speech_model(pair_folder, compile_once, tmp_path):
    talk = tmp_path / "talk.wav"
    soundfile.write(talk, np.concatenate([sound(1, seed) for seed in range(4)]), RATE)
    folder = compile_once(pair_folder("whisper"), "ort", weights="int8", samples=talk)
    record = json.loads((folder / "manifest.json").read_text())
    quality, stored = record["quality"], record["quantisation"]
    assert (quality["data"], quality["calibrated"]) == ("talk.wav", True)
    assert 0 < quality["kl"] < 0.01
    assert stored["weight_bytes"] < stored["fp32_weight_bytes"] / 2
    assert "with the stored weights" in list(Bundle(folder).check())[-1]
