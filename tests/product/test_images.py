"""Image files in, labels out. The references are torchvision's steps in Pillow, and transformers."""

import dataclasses
import io
import json
import re

import numpy as np
import pytest
import torch
import zoo
from harness import THREE_ENGINES, assert_close, eager, refusal, run_py
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torch import nn

import qplan
from qplan.data.labels import read_labels
from qplan.data.preprocessing import parse_preprocessing
from qplan.runtime.cli import main
from qplan.runtime.inputs.images import prepared

ON_ORT = {"target": THREE_ENGINES, "split": "ort", "lock": None}
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STEPS = f"resize=19 crop=16 mean={MEAN}, std={STD}"
LABELS = ["cat", "dög, small", "<b>\x1b[2J"]


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def network(channels=3):
    return zoo.randomised(
        nn.Sequential(nn.Conv2d(channels, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 3))
    )


def as_in_training(path):
    """Resize(19), CenterCrop(16), ToTensor and Normalize."""
    image = Image.open(path).convert("RGB")
    size = [int(19 * side / min(image.size)) for side in image.size]
    left, top = (round((side - 16) / 2.0) for side in size)
    image = image.resize(size, Image.BILINEAR).crop((left, top, left + 16, top + 16))
    return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "inner").mkdir()
    kinds = {
        "a.JPG": "RGB",
        "b.png": "RGBA",
        "c.png": "P",
        "d.jpeg": "CMYK",
        "inner/e.bmp": "L",
        "f.webp": "RGB",
    }
    for index, (name, mode) in enumerate(kinds.items()):
        picture(30 + 7 * index, 60 - 9 * index, index).convert(mode).save(folder / name)
    (folder / "notes.txt").write_text("no image")
    (folder / "._a.JPG").write_text("as macOS leaves on a stick")
    return folder, sorted(folder / name for name in kinds)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    options = {"preprocess": STEPS, "labels": folder / "labels.txt", "output": folder / "build"}
    return qplan.compile(network(), "x=float32[1,3,16,16]", **options, **ON_ORT).path


def test_a_folder_is_classified_as_in_training(classifier, photos):
    folder, files = photos
    lines = run_py(classifier, "classify", folder, "--top", "3", "--json").stdout.splitlines()
    for file, line in zip(files, map(json.loads, lines), strict=True):
        scores = torch.tensor(eager(network(), as_in_training(file))[0][0])
        order = scores.argsort(descending=True).tolist()
        assert line["image"] == str(file)
        assert [(each["index"], each["label"]) for each in line["classes"]] == [(i, LABELS[i]) for i in order]
        chances = [each["probability"] for each in line["classes"]]
        assert chances == pytest.approx(scores.softmax(0)[order].tolist(), abs=1e-4)
    assert "pillow" in (classifier / "requirements.txt").read_text()
    assert "run.py classify" in (classifier / "README.md").read_text()


def test_the_other_ways_in_agree(classifier, photos, tmp_path, capsys):
    first, second, *_ = photos[1]
    assert main(classifier, ["infer", "--image", str(first), str(second), "--output", str(tmp_path)]) == 0
    (expected,) = eager(network(), as_in_training(second))
    assert_close(np.load(tmp_path / "b.png.npz")["output"], expected)
    assert qplan.load(classifier).classify(Image.open(second), top=1)[0].index == expected.argmax()
    assert main(classifier, ["classify", str(first), "--top", "9"]) == 0
    assert "<b>\\x1b[2J (" in capsys.readouterr().out


class Bytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x.permute(0, 3, 1, 2).float() / 255).softmax(1)


def test_bytes_with_channels_last_in_a_fixed_batch_turned_upright(tmp_path):
    steps = "resize=16x16 filter=nearest channels=bgr exif=true"
    built = qplan.compile(
        Bytes(), "x=uint8[2,16,16,3]", preprocess=steps, output=tmp_path / "build", **ON_ORT
    )
    upright, exif = picture(16, 16), Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    upright.transpose(Image.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    pixels = np.asarray(upright)[None, ..., ::-1].copy()
    with qplan.load(built) as bundle:
        assert np.array_equal(bundle.preprocess(tmp_path / "phone.png")["x"], [*pixels] * 2)
        best = bundle.classify(tmp_path / "phone.png")[0]
    assert (best.label, best.probability) == (None, pytest.approx(eager(Bytes(), pixels)[0].max(), abs=1e-4))


def test_a_folder_of_images_calibrates_a_gray_model(photos, tmp_path):
    options = {
        "weights": "int8",
        "activations": "int8",
        "samples": photos[0],
        "max_kl": 9,
        "output": tmp_path / "b",
    }
    built = qplan.compile(
        network(1), "x=float32[n:1..4,1,16,16]", preprocess="resize=16x16", **options, **ON_ORT
    )
    assert (built.quality.data, built.as_dict()["quality"]["calibrated"]) == (photos[0].name, True)
    gray = Image.open(photos[1][0]).convert("L").resize((16, 16), Image.BILINEAR)
    assert_close(qplan.load(built).preprocess(photos[1][0])["x"], np.float32(gray)[None, None] / 255)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_hugging_face_models_processor_comes_along_only_if_it_matches(flipped, tmp_path):
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "no", 1: "yes"})
    zoo.randomised(hf.ResNetForImageClassification(config)).save_pretrained(tmp_path / "model")
    if flipped:  # it turns the channels round, which no setting that qplan reads says
        processor = hf.MobileViTImageProcessorPil(size={"shortest_edge": 40}, crop_size=32)
    else:
        processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    processor.save_pretrained(tmp_path / "model")
    built = qplan.compile(tmp_path / "model", output=tmp_path / "build", **ON_ORT)
    assert any("add --preprocess" in note for note in built.notes) == flipped
    if flipped:
        assert "compile it with --preprocess" in refusal(run_py(built.path, "classify", "any.png"))
        return
    with qplan.load(built) as bundle:
        for image in (picture(50, 93), picture(71, 44)):
            assert_close(bundle.preprocess(image)["pixel_values"], np.array(processor(image)["pixel_values"]))
        assert {guess.label for guess in bundle.classify(image)} == {"no", "yes"}


def encoded(image, form="PNG"):
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "it is no image"),
        (encoded(picture(8, 8), "EPS"), "it is no image"),
        (encoded(picture(64, 64), "JPEG")[:900], "cannot be read"),
        (encoded(Image.new("I;16", (20, 20))), "more than 8 bits"),
        (encoded(Image.new("1", (200_000, 1))), "too narrow"),
        (b"P6 10000 10000 255 ", "shrink it"),
        (b"P6 99999 99999 255 ", "shrink it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(content, cause, classifier, tmp_path):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(qplan.BundleError, match=rf"bad\.png: .*{cause}"):
        qplan.load(classifier).classify(tmp_path / "bad.png")


def test_a_mistyped_exif_tag_is_refused_in_a_file_or_an_opened_image(classifier, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "maker"})
    as_a_number = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x28\x00\x02")  # ResolutionUnit
    picture(20, 20).save(path := tmp_path / "bad.jpg", exif=as_a_number)
    form = dataclasses.replace(qplan.load(classifier).manifest.images, exif=True)
    with Image.open(path) as opened:
        for image, place in ((path, "bad.jpg"), (opened, "the image")):
            with pytest.raises(qplan.BundleError, match=f"{place}: it cannot be read"):
                prepared(form, image)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"preprocess": "imagenet"}, "write it like 'resize=256"),
        ({"preprocess": "resize=16"}, "add crop=16; or stretch"),
        ({"preprocess": "resize=8 crop=16"}, "nothing is padded"),
        ({"preprocess": "resize=16x16 std=0"}, "positive number"),
        ({"preprocess": "resize=16x16 mean=0,5"}, "one for each of three"),
        ({"preprocess": "resize=16x16 size=3"}, "size is no key"),
        ({"preprocess": "resize=32x32"}, r"32x32 .* takes x=float32\[1,3,16,16\]"),
        ({"preprocess": "resize=16x16 mean=127.5"}, "add range=255"),
        ({"preprocess": "resize=16x16", "labels": "two.txt"}, "2 labels"),
        ({"labels": "two.txt"}, "add --preprocess"),
        ({"samples": ".", "weights": "int8"}, "add --preprocess"),
    ],
)
def test_steps_that_cannot_be_the_models_are_refused(options, cure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.txt").write_text("a\nb\n")
    with pytest.raises(qplan.QplanError, match=cure):
        qplan.compile(network(), "x=float32[1,3,16,16]", **options, **ON_ORT)


WORDS = [" ", *re.findall(r"\S+", "resize crop mean std range = = 16 0.5 x , [ nan -")]


@given(st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_steps_are_read_or_refused(text):
    try:
        assert len(parse_preprocessing(f"resize=16x16 {text}").size) == 2
    except qplan.QplanError as error:
        assert str(error).startswith("--preprocess: ")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfb\r\na \r\n\r\n",
        "b\na".encode("utf-16"),
        b'["b", "a"]',
        b'{"1": "a", "0": "b"}',
        b'{"a": 1, "b": 0}',
    ],
)
def test_labels_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    assert read_labels(tmp_path / "labels") == ["b", "a"]


@pytest.mark.parametrize(
    "content", [b"a\n\nb", b'{"a": 1, "b": 2}', b'{"a": 0, "b": 0}', b'{"0": ["a"]}', b"\xe9"]
)
def test_labels_that_could_shift_are_refused(content, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(qplan.QplanError, match="labels: "):
        read_labels(tmp_path / "labels")
