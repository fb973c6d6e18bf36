"""How a tower is planned and shown, how images are prepared, and what is refused."""

import functools
import json
import shutil

import numpy as np
import pytest
import transformers as hf
import vision_models
from fleet import write_target
from harness import compile_to, plant, qplan, source, target_with
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.errors import MismatchError, QplanError
from qplan.passes.load import load
from qplan.passes.vision.processor import eager_inputs
from qplan.runtime.format.image_tokens import ImageTile, piece_end, placed
from qplan.runtime.inputs import pictures


@pytest.fixture(scope="module")
def task(saved):
    """By family and settings of the workload, the model as it is fitted to those."""
    loaded = functools.cache(lambda family: load(source(saved(family)), 8))

    @functools.cache
    def fit(family, max_context=512, **workload):
        return loaded(family).fit(target_with(max_context=max_context, **workload))[0]

    return fit


def test_the_planner_gives_the_tower_to_the_device_with_the_arithmetic(tmp_path):
    """From a config alone: SmolVLM's widths, and one block in each part."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    config = hf.Idefics3Config(
        text_config=sizes | {"model_type": "llama", "vocab_size": 49280},
        vision_config=sizes | {"image_size": 512, "patch_size": 16},
        architectures=["Idefics3ForConditionalGeneration"],
        image_token_id=9,
        pad_token_id=2,
        scale_factor=4,
    )
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 1024}, max_image_size={"longest_edge": 512})
    for part in (config, images):
        part.save_pretrained(tmp_path)
    npu = {"backend": "openvino", "kind": "npu", "peak_flops": "4 TFLOP/s", "bandwidth": "3 GB/s"}
    devices = {"cpu": {"backend": "onnx"}, "npu": npu | {"static_shapes": True}}
    target = write_target(tmp_path / "edge.yaml", {}, devices, objective="latency")
    said = qplan("plan", tmp_path, "--target", target, "--report", tmp_path / "plan.html").stdout
    assert "  vision   npu (openvino)" in said and "  decode   cpu (onnx)" in said
    assert "(320 are an image's)" in said and "an image of 5 tiles in" in (tmp_path / "plan.html").read_text()


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3_vl", "llava"])
@settings(max_examples=25)
@given(height=st.integers(1, 150), width=st.integers(1, 150))
def test_an_image_of_any_size_gets_the_processors_pixels(family, height, width, task):
    vision, image = task(family).vision, pictures.made_up(height, width)
    expected = vision_models.built(family)[1].image_processor(image, return_tensors="np")
    (picture,) = pictures.read_pictures(vision, [image], 512)
    for name, found in eager_inputs(vision, picture.tiles, expected).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5, strict=name == "pixel_values")


@pytest.mark.parametrize(
    ("family", "most", "size"),
    [
        ("smolvlm", 19, {"longest_edge": 16}),
        ("smolvlm", 20, {"longest_edge": 32}),
        ("qwen3_vl", 20, {"shortest_edge": 256, "longest_edge": 20 * 64}),
    ],
)
def test_a_limit_on_an_images_tokens_is_the_processors_size(family, most, size, task):
    vision = task(family, image_tokens=most).vision
    processor = vision_models.built(family)[1]
    for image in (pictures.made_up(*each) for each in ((90, 90), (30, 99), (70, 50))):
        read = pictures.read_pictures(vision, [image], 512)
        expected = processor(text=vision.placeholder, images=[image], size=size, return_tensors="np")
        spelt = processor.tokenizer.encode(pictures.spelt_out(vision, read, vision.placeholder))
        assert read[0].grid.tokens <= most and spelt == expected["input_ids"][0].tolist()
        found = eager_inputs(vision, read[0].tiles, expected)["pixel_values"]
        np.testing.assert_allclose(found, expected["pixel_values"], atol=1e-5)


@given(st.lists(st.integers(0, 20), min_size=2, max_size=4), st.integers(1, 40))
def test_no_piece_of_a_prompt_parts_tokens_that_attend_to_each_other(task, gaps, most):
    vision = task("gemma3").vision
    ids = [x for gap in gaps for x in [*[vision.token_id] * 16, *[9] * gap]]
    tokens, start = placed(vision, ids, [(ImageTile(b"", 16, dict), 16) for _ in gaps]), 0
    while start < len(ids):
        stop = min(start + most, len(ids))
        stop = piece_end(start, stop, tokens.get(stop - 1))
        assert 0 < stop - start <= max(most, 16) and (stop not in tokens or tokens[stop].row == 0)
        start = stop


def test_limits_that_no_image_fits_are_refused(task):
    with pytest.raises(QplanError, match=r"at least 16 tokens, and workload\.image_tokens is 15"):
        task("gemma3", image_tokens=15)
    with pytest.raises(QplanError, match=r"even a small image takes 16 tokens.*raise workload\.max_context"):
        task("gemma3", max_context=17, prompt_tokens=4, new_tokens=4)


@pytest.mark.parametrize(
    ("name", "images", "cause"),
    [
        ("LlavaNext", "LlavaNext", "LlavaNextImageProcessor gives its tower `image_sizes`"),
        ("Glm4v", "Glm4v", "Glm4vVisionModel cannot be run on one tile .it computes more from its images'"),
        ("PaliGemma", "Siglip", "GemmaModel attends to later tokens, and not just to an image's own"),
        ("Gemma3n", "Siglip", "it reads sound too"),
    ],
)
def test_a_refusal_names_the_module_and_what_it_does(name, images, cause, tmp_path):
    getattr(hf, f"{name}Config")(architectures=[f"{name}ForConditionalGeneration"]).save_pretrained(tmp_path)
    settings = {"image_processor_type": f"{images}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(QplanError, match=f"{cause}.*; add --text-only"):
        load(source(tmp_path), 8, weights=False)


def test_a_processor_that_does_more_than_the_runner_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("llava"), tmp_path / "model")
    content = json.loads((path := folder / "processor_config.json").read_text())
    content["image_processor"] |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    path.write_text(json.dumps(content))
    with pytest.raises(QplanError, match="LlavaImageProcessor makes other `pixel_values` of a wide image"):
        load(source(folder), 8)


def test_verification_finds_an_images_features_in_the_wrong_order(saved, target, monkeypatch, tmp_path):
    fault = """
        _values = ImageToken.values
        ImageToken.values = lambda self: {**_values(self), IMAGE_FEATURES: self.tile.features[~self.row]}
    """
    plant(monkeypatch, "format/image_tokens.py", fault)
    with pytest.raises(MismatchError, match="a prompt with images"):
        compile_to(tmp_path / "build", saved("llava"), "ort", target=target())
