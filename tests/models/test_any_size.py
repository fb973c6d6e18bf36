"""Dynamic lengths and image sizes, on each back end, against eager PyTorch."""

import any_size
import numpy as np
import pytest
from harness import DEVICES, ROOT, assert_close, eager

from qplan.runtime import Bundle, BundleError
from qplan.runtime.inputs import feeds

FILE = ROOT / "tests/any_size.py"


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, device) for name in ("Lines", "Images") for device in DEVICES.values()),
        ("Yolo", "ort,tvm,ov"),
        ("convnext", "ov,ort"),
        ("depth_anything", "ort:2,tvm"),
    ],
)
def test_it_matches_at_any_size(name, device, compile_once):
    build = getattr(any_size, name)
    bundle, module = Bundle(compile_once(f"{FILE}:{name}", device, build.inputs)), build()
    random = np.random.default_rng(7)
    for seed in range(100, 106):
        sizes = {name: int(random.choice(axis.sizes)) for name, axis in bundle.manifest.axes.items()}
        arrays = feeds.sample(bundle.manifest, sizes, seed)
        for found, expected in zip(bundle.infer(arrays).values(), eager(module, **arrays), strict=True):
            assert_close(found, expected)
    if name == "Yolo":
        with pytest.raises(BundleError, match=r"\[1, 3, 20, 16\].*height:8\.\.64/8"):
            bundle.infer(x=np.zeros((1, 3, 20, 16), np.float32))
