"""A damaged manifest is refused, or else the runner works from it."""

import json
import shutil

import numpy as np
import pytest
import zoo
from harness import ZOO, compile_to
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.runtime import Bundle, BundleError
from qplan.runtime.cli import main
from qplan.runtime.format.manifest import Manifest

GONE = object()
JUNK = st.sampled_from(
    [
        GONE,
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        2**24,
        2**63,
        1.5,
        float("nan"),
        "",
        ".",
        "..",
        "/",
        "x",
        "\0",
        "\ud800",
    ]
) | st.sampled_from(["x" * 5000, "run.py", "tokens", "CPU", [], [0], [[]], ["x"], {}, {"x": 1}])


class Copy:
    def __init__(self, original, folder):
        self.folder = shutil.copytree(original, folder / "copy")
        self.text = (original / "manifest.json").read_text()
        data = json.loads(self.text)
        self.keys = list(keys_of({key: data[key] for key in Manifest.__dataclass_fields__}))

    def damage(self, key, value):
        part = data = json.loads(self.text)
        for step in key[:-1]:
            part = part[step]
        if value is GONE:
            del part[key[-1]]
        else:
            part[key[-1]] = value
        (self.folder / "manifest.json").write_text(json.dumps(data))


def keys_of(part, key=()):
    """Of long collections, the ends."""
    items = list(
        part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ()
    )
    alike = isinstance(part, list) or key == ("files",)
    for step, item in items[:: max(1, len(items) - 1) if alike else 1]:
        yield (*key, step)
        yield from keys_of(item, (*key, step))


@pytest.fixture(scope="module")
def decoder(decoder_bundle, tmp_path_factory):
    return Copy(decoder_bundle("llama", "ort,ov,tvm"), tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    np.savez(folder / "in.npz", x=np.ones((2, 12)))
    return Copy(compile_to(folder / "build", f"{ZOO}:Mlp", "ort,tvm", zoo.Mlp.inputs), folder)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (("stages", 0, "threads"), "2", r"stages\[0\].threads is '2', and must be a whole number"),
        (("stages", 0, "threads"), 10**6, "must be from 1 to 4096"),
        (("decoder", "prefill_chunk"), 0, "decoder.prefill_chunk is 0"),
        (("decoder", "eos_ids"), GONE, "decoder.eos_ids is missing"),
        (("decoder", "max_context"), 4096, "the model is not as compiled"),
        (("stages", 2, "options"), {}, r"stages\[2\] is not as compiled"),
        (("stages", 0, "caches", 0, "kind"), "ring", r"caches\[0\].kind is 'ring', and must be one of"),
        (("stages", 0, "caches", 0, "head_size"), 8, r"stages\[0\] is not as compiled"),
        (("task",), "forward", "do not suit the task forward"),
        (("version",), 1, r"stages\[0\] is not as compiled"),
        (("decoder", "draft"), ".", "no path inside the bundle"),
        (("phases", "decode", 1), GONE, "nothing before tvm.* computes its input"),
        (("phases", "decode", 2), GONE, "no stage computes the output logits"),
    ],
)
def test_damage_is_named(decoder, key, value, cause):
    decoder.damage(key, value)
    with pytest.raises(BundleError, match=f"manifest.json: it is damaged .*{cause}"):
        Bundle(decoder.folder)


def test_threads_may_be_edited(network):
    network.damage(("stages", 0, "threads"), 1)
    assert main(network.folder, ["check"]) == 0


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_a_decoder_runs_or_refuses(decoder, data):
    decoder.damage(data.draw(st.sampled_from(decoder.keys)), data.draw(JUNK))
    commands = [["generate", "--chat", "--prompt", "Hi", "--json"], ["check"], ["bench", "--runs", "1"]]
    assert main(decoder.folder, data.draw(st.sampled_from(commands))) in (0, 2)


@given(st.data())
def test_a_network_runs_or_refuses(network, data):
    network.damage(data.draw(st.sampled_from(network.keys)), data.draw(JUNK))
    home = network.folder.parent
    commands = [["infer", f"--input={home}/in.npz", f"--output={home}/out.npz"], ["check"], ["bench"]]
    assert main(network.folder, data.draw(st.sampled_from(commands))) in (0, 2)
