"""The generated runner, in a process of its own."""

import contextlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zoo
from harness import ZOO, compile_to, refusal, run_py
from hypothesis import given
from hypothesis import strategies as st

from qplan.runtime import Bundle, BundleError, Sampling
from qplan.runtime.format.manifest import File, read_manifest


@pytest.fixture(scope="module")
def decoder(decoder_bundle):
    return decoder_bundle("llama", "ort,ov,tvm")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return compile_to(tmp_path_factory.mktemp("encoder"), f"{ZOO}:bert", "ort")


def test_generate_streams_what_json_reports(decoder, tmp_path):
    options = [
        "generate",
        "--prompt",
        "Hi",
        "--chat",
        "--temperature",
        "2",
        "--top-k",
        "40",
        "--top-p",
        "0.9",
        "--seed",
        "3",
    ]
    result = json.loads(run_py(decoder, *options, "--json", "--logits", tmp_path / "logits.npy").stdout)
    streamed = subprocess.run([sys.executable, decoder / "run.py", *options], capture_output=True, check=True)
    assert streamed.stdout.decode() == result["text"] + "\n"
    assert result["devices"] == ["ort", "ov", "tvm"]
    assert min(result["first_token_s"], result["per_token_s"]) > 0
    assert np.load(tmp_path / "logits.npy").shape == (len(result["ids"]), zoo.VOCABULARY)


def test_generate_takes_several_prompts_and_samples(decoder, tmp_path):
    options = ["generate", "--ids", "5,6", "--ids", "7", "--samples", 2, "--temperature", 1, "--seed", 3]
    options += ["--max-new-tokens", 4, "--slots", 3]
    found = json.loads(run_py(decoder, *options, "--json", "--logits", tmp_path / "logits.npy").stdout)
    expected = Bundle(decoder).generate_batch(
        [[5, 6], [7]], 2, max_new_tokens=4, sampling=Sampling(1, seed=3)
    )
    assert [(item["prompt"], item["sample"], item["ids"]) for item in found["completions"]] == [
        (index // 2, index % 2, result.ids) for index, result in enumerate(expected)
    ]
    assert len(np.load(tmp_path / "logits.npy")) == sum(len(result.ids) for result in expected)


def test_bench_reports_measurements(decoder, encoder):
    result = json.loads(
        run_py(decoder, "bench", "--prompt-tokens", 9, "--new-tokens", 3, "--batch", 2, "--json").stdout
    )
    assert result["prefill_tokens_per_s"] == pytest.approx(2 * 9 / result["first_token_s"])
    assert result["decode_tokens_per_s"] == pytest.approx(2 / result["per_token_s"])
    result = json.loads(run_py(encoder, "bench", "--json").stdout)
    assert (result["basis"], result["items_per_s"]) == ("measured", pytest.approx(1 / result["latency_s"]))


def test_it_imports_without_torch_or_the_compiler(decoder):
    code = (
        f"import sys; sys.path.insert(0, {str(decoder)!r}); import run;"
        "print(run.load().generate([5, 6], max_new_tokens=3).ids,"
        " sys.modules.keys() & {'torch', 'transformers', 'qplan', 'onnx', 'tvm', 'zmq', 'PIL'}"
        " | {name for name in sys.modules if name.startswith(run.runtime.__name__ + '.tasks.seq2seq')})"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == f"{Bundle(decoder).generate([5, 6], max_new_tokens=3).ids} set()\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "--prompt", "x" * 641], "641 tokens.*holds 640.*max_context"),
        (["generate", "--prompt", ""], "empty"),
        (["generate", "--ids", "1,301"], "301 is outside the vocabulary"),
        (["generate", "--ids", "1", "--temperature", "-1"], "temperature"),
        (["generate", "--ids", "1", "--top-p", "0.5"], "give a temperature"),
        (["generate", "--ids", "1", "--logits", "/absent/logits.npy"], "cannot be written"),
        (["bench", "--prompt-tokens", "640"], "context of 640"),
        (["infer", "--input", "absent.npz", "--output", "out.npz"], "absent.npz: No such file"),
        (["infer", "--input", __file__, "--output", "out.npz"], "numpy.savez"),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_one_message(decoder, arguments, cause):
    assert re.search(cause, refusal(run_py(decoder, *arguments)))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "`input_ids` is missing"),
        ({"ids": [[1]]}, r"no input `ids`.*input_ids=int64\[batch:1..32,length:1..70\]"),
        ({"input_ids": [[1] * 71]}, r"shape \[1, 71\]"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "`attention_mask` has the shape"),
        ({"input_ids": [[1.5]]}, "holds float64"),
        ({"input_ids": [[50]]}, "0 to 49"),
    ],
)
def test_wrong_arrays_never_reach_an_engine(encoder, arrays, cause):
    with pytest.raises(BundleError, match=cause):
        Bundle(encoder).infer(arrays)


def test_a_refused_request_leaves_the_old_output(encoder, tmp_path):
    np.savez(tmp_path / "in.npz", wrong=[1])
    (tmp_path / "out.npz").write_text("earlier")
    refusal(run_py(encoder, "infer", "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"))
    assert {path.name for path in tmp_path.iterdir()} == {"in.npz", "out.npz"}
    assert (tmp_path / "out.npz").read_text() == "earlier"


def test_check_finds_each_kind_of_damage(decoder, tmp_path):
    copy = shutil.copytree(decoder, tmp_path / "copy")
    assert "PyTorch's answer" in run_py(copy, "check").stdout
    weights = next(copy.glob("stages/tvm/weights/*.bin"))
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "SHA-256" in refusal(run_py(copy, "check"))

    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["files"][weights.relative_to(copy).as_posix()]["sha256"] = File.of(weights).sha256
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert "differs from PyTorch" in refusal(run_py(copy, "check"), status=4)

    weights.unlink()
    assert "missing" in refusal(run_py(copy, "generate", "--ids", "1"))
    (copy / "manifest.json").write_text(json.dumps({**manifest, "version": 99}))
    assert "version 99" in refusal(run_py(copy, "check"))


@given(st.data())
def test_a_damaged_manifest_is_read_or_refused(encoder, tmp_path_factory, data):
    folder, manifest = (
        tmp_path_factory.mktemp("manifest"),
        json.loads((encoder / "manifest.json").read_text()),
    )
    key = data.draw(st.sampled_from(["format", "inputs", "axes", "decoder", "stages", "phases", "files"]))
    junk = st.recursive(
        st.none() | st.integers() | st.text(max_size=3),
        lambda x: st.lists(x) | st.dictionaries(st.text(max_size=3), x),
        max_leaves=4,
    )
    text = json.dumps({**manifest, key: data.draw(junk)})
    (folder / "manifest.json").write_text(text[: data.draw(st.none() | st.integers(0, len(text)))])
    with contextlib.suppress(BundleError):
        read = read_manifest(folder)
        assert {name for names in read.phases.values() for name in names} <= {
            stage.name for stage in read.stages
        }
