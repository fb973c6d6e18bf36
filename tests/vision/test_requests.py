"""Images through `run.py generate`, the Python interface and the server, and what each refuses."""

import base64
import io
import json
import struct
import zlib

import openai
import pytest
import torch
from harness import refusal, run_py
from PIL import Image
from servers import serving
from vision_models import IMAGE, answer, chat, picture

from qplan.runtime import Bundle, BundleError

TOKENS = 6
OPTIONS = {"max_new_tokens": TOKENS, "ignore_eos": True}
WIDE, TALL = picture(40, 70), picture(33, 12, 1)


def _claiming(width, height):
    """A small PNG file whose header states this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + WIDE[24:29]
    return WIDE[:12] + header + struct.pack(">I", zlib.crc32(header)) + WIDE[33:]


BAD = {
    "it is no image": b"GIF?",
    "it cannot be read": WIDE[: len(WIDE) // 2],
    "an image must have 1 to 67108864 pixels": _claiming(9000, 9000),
    "an image must have 1 to": _claiming(2**20, 2**20),
    "it is too narrow": picture(1, 300),
}


@pytest.fixture(scope="module")
def folder(built):
    return built("smolvlm", "npu", "ort")


@pytest.fixture(scope="module")
def model(folder):
    with Bundle(folder) as bundle:
        yield bundle


@pytest.fixture(scope="module")
def server(folder):
    with Bundle(folder, 2) as bundle, serving(bundle) as running:
        running.client = openai.OpenAI(base_url=f"http://127.0.0.1:{running.port}/v1", api_key="none")
        yield running


def url_of(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def as_sent(*parts):
    """A part is text, the bytes of an image's file, or a dict."""
    spelt = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    urls = [{"type": "image_url", "image_url": {"url": url_of(x)}} if type(x) is bytes else x for x in spelt]
    return [{"role": "user", "content": urls}]


def test_generate_puts_its_images_before_the_prompt(folder, tmp_path):
    for name, file in (("a.png", WIDE), ("b.png", TALL), ("c.png", b"text")):
        (tmp_path / name).write_bytes(file)
    options = "generate", "--prompt", "What?", "--max-new-tokens", TOKENS, "--ignore-eos", "--json"
    done = run_py(folder, *options, "--image", tmp_path / "a.png", "--image", tmp_path / "b.png")
    assert json.loads(done.stdout)["ids"] == answer("smolvlm", chat(WIDE, TALL, "What?"), TOKENS).ids
    assert "c.png: it is no image" in refusal(run_py(folder, *options, "--image", tmp_path / "c.png"))


def test_every_way_to_give_an_image_has_one_answer(model, tmp_path):
    (path := tmp_path / "a.png").write_bytes(WIDE)
    expected = answer("smolvlm", chat(WIDE, "What?"), TOKENS)
    bare = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    ways = [("What?", [x]) for x in (path, str(path), WIDE, Image.open(io.BytesIO(WIDE)))]
    ways += [(bare, [WIDE]), (expected.prompt, [WIDE]), (chat(path, "What?"), [])]
    ways += [("<turn>user\n<image>What?</s><turn>assistant\n", [WIDE])]
    for prompt, images in ways:
        assert model.generate(prompt, images=images, **OPTIONS).ids == expected.ids


def test_an_images_mark_in_a_message_is_only_text(model):
    marked, plain = (model.answers(chat(WIDE, x))[0].request.prompt for x in ("<image>", "_image_"))
    assert (len(marked), marked.count(IMAGE)) == (len(plain), 28)


@pytest.mark.parametrize(
    ("prompt", "images", "words"),
    [
        *(("What?", [TALL, file], f"image 2: .*{words}") for words, file in BAD.items()),
        ("What?", ["absent.png"], r"absent\.png: it cannot be read"),
        ("What?", [3], "is no image; give a path"),
        ("What?", WIDE, "images is a list"),
        ("What?", [WIDE] * 10, "image 10: with it the images take 280 tokens, .* holds 256"),
        ("?" * 240, [WIDE], r"the prompt has \d+ tokens, and this bundle's context holds 256"),
        ("<image><image>", [WIDE], "has <image> 2 times, and there are 1 images"),
        ([4, 4, 9], [WIDE], r"has 2 image tokens \(id 4\), and its images take 28"),
        (chat(WIDE), [TALL], "no place for 1 of the images"),
        (chat(None), [], "more image parts than images"),
        (as_sent(WIDE), [], "qplan fetches no URL"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 40 else "",
)
def test_a_bad_request_gets_its_cause(prompt, images, words, model):
    with pytest.raises(BundleError, match=words):
        model.generate(prompt, images=images)


def test_the_openai_client_gets_transformers_answer_and_a_cached_image(server, model):
    options, cached = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}, []
    for parts in (("Of ", WIDE, " and ", TALL, "?"), ("Of ", WIDE, "?"), ("Of ", picture(40, 70, 5), "?")):
        expected = answer("smolvlm", chat(*parts), TOKENS)
        reply = server.client.chat.completions.create(
            messages=as_sent(*parts), max_tokens=TOKENS, logprobs=True, **options
        )
        chances = torch.tensor(expected.logits).log_softmax(1).amax(1).tolist()
        assert [x.logprob for x in reply.choices[0].logprobs.content] == pytest.approx(chances, abs=1e-4)
        assert reply.usage.prompt_tokens == len(expected.prompt)
        cached.append(reply.usage.prompt_tokens_details.cached_tokens - expected.prompt.index(IMAGE))
    assert cached[1] > 28 and cached[2] == 0
    content = [{"type": "input_image", "image_url": url_of(WIDE)}, {"type": "input_text", "text": "What?"}]
    whole = server.client.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=TOKENS, **options
    )
    assert whole.output_text == model.generate(chat(WIDE, "What?"), **OPTIONS).text


def test_the_server_refuses_what_is_no_image_in_a_data_url(server, tmp_path):
    (tmp_path / "a.png").write_bytes(WIDE)
    urls = {
        f"http://127.0.0.1:{server.port}/health": "this server fetches nothing",
        (tmp_path / "a.png").as_uri(): "opens no file",
        str(tmp_path / "a.png"): "opens no file",
        "data:image/png;base64,@@": "is not valid base64",
    }
    cases = [(as_sent({"type": "image_url", "image_url": {"url": x}}), words) for x, words in urls.items()]
    cases += [(as_sent(file), words) for words, file in BAD.items()]
    cases += [([{**as_sent(WIDE)[0], "role": "system"}], "in a user's message, an image")]
    for messages, words in cases:
        status, body = server.call("/v1/chat/completions", {"messages": messages})
        assert status == 400 and words in body["error"]["message"]
    for messages in (as_sent(*[WIDE] * 10), as_sent(WIDE, "?" * 240)):
        status, body = server.call("/v1/chat/completions", {"messages": messages})
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


def test_a_bundle_of_text_refuses_an_image(decoder_bundle):
    with Bundle(decoder_bundle("llama", "ort")) as text:
        for prompt, images in (("What?", [WIDE]), (chat(WIDE), [])):
            with pytest.raises(BundleError, match="this bundle reads no images"):
                text.generate(prompt, images=images)
        with serving(text) as running:
            status, body = running.call("/v1/chat/completions", {"messages": as_sent(WIDE)})
    assert status == 400 and "this bundle reads no images" in body["error"]["message"]
