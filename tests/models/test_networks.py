"""Networks of other kinds, on each back end, against eager PyTorch."""

import shutil

import networks
import numpy as np
import pytest
import zoo
from harness import DEVICES, ROOT, ZOO, assert_close, compile_to, eager, run_apart

from qplan.errors import QplanError
from qplan.runtime import Bundle
from qplan.runtime.inputs import feeds

FILE = ROOT / "tests/networks.py"
NAMES = ["AnySize", "Pools", "Recurrent", "Unrolled", "Denoiser", "Messages", "vit", "speech"]


def infer_each(run, cases):
    return list(run.load().infer_many(cases))


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_it_matches_at_every_size(name, device, compile_once):
    build = getattr(networks, name)
    if (name, device) == ("Recurrent", "tvm"):
        with pytest.raises(QplanError, match=r"LSTM, from .* in lstm .* onnx or openvino"):
            compile_once(f"{FILE}:{name}", device, build.inputs)
        return
    folder, module, cases = compile_once(f"{FILE}:{name}", device, build.inputs), build(), []
    manifest = Bundle(folder).manifest
    for extra in (0, 1, 6, 13):
        sizes = {axis: min(span.low + extra, span.high) for axis, span in manifest.axes.items()}
        cases.append(arrays := feeds.sample(manifest, sizes, seed=100 + extra))
        if "edges" in arrays:
            arrays["edges"] = np.random.default_rng(0).integers(0, sizes["count"], arrays["edges"].shape)
    for arrays, outputs in zip(cases, run_apart(folder, infer_each, cases), strict=True):
        for found, expected in zip(outputs.values(), eager(module, **arrays), strict=True):
            assert_close(found, expected)


def test_an_axis_whose_typical_size_is_one_stays_dynamic(compile_once):
    bundle = Bundle(compile_once(f"{ZOO}:Skips", "ort,ov,tvm", ["x=float32[batch:1..8@1,12]"]))
    for batch in (1, 2, 7):
        arrays = feeds.sample(bundle.manifest, {"batch": batch}, seed=batch)
        for found, expected in zip(bundle.infer(arrays).values(), eager(zoo.Skips(), **arrays), strict=True):
            assert_close(found, expected)


def test_a_stage_of_over_two_gigabytes_runs_after_it_is_moved(tmp_path):
    (tmp_path / "edge.yaml").write_text(
        "devices: {cpu: {backend: onnx, peak_flops: 1 GFLOP/s, bandwidth: 1 GB/s, memory: 8 GiB}}"
    )
    built = compile_to(
        tmp_path / "build", f"{FILE}:Huge", "cpu", networks.Huge.inputs, tmp_path / "edge.yaml"
    )
    moved = built.rename(tmp_path / "moved")
    try:
        assert max(path.stat().st_size for path in moved.rglob("*")) > 2**31
        found = Bundle(moved).infer(ids=[0, networks.Huge.rows - 1])["output"]
        assert found[:, 0].tolist() == [1, 2]
    finally:
        shutil.rmtree(moved)
