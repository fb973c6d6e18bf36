import json
import shutil

import pytest
from calibrations import TARGET, feed, simulated, tiny_models
from harness import qplan, run_py


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """For b, from a kit that has been moved."""
    folder = tmp_path_factory.mktemp("kit")
    (folder / "t.yaml").write_text(TARGET)
    with tiny_models():
        made = qplan("calibrate", "--target", folder / "t.yaml", "--device", "b", "--kit", folder / "kit")
    assert made.exit_code == 0 and (folder / "t.yaml").read_text() == TARGET
    assert "onnxruntime" in (folder / "kit/requirements.txt").read_text()
    found = json.loads(run_py(shutil.move(folder / "kit", folder / "moved")).stdout)
    for run in found["entries"][0]["runs"]:
        assert len(run["samples"]) >= 2 and all(min(each["seconds"].values()) > 0 for each in run["samples"])
    return simulated(found)


@pytest.fixture(scope="session")
def calibrated_text(results, tmp_path_factory):
    (path := tmp_path_factory.mktemp("target") / "t.yaml").write_text(TARGET)
    assert feed(path, results).exit_code == 0
    return path.read_text()


@pytest.fixture
def target(calibrated_text, tmp_path):
    (tmp_path / "t.yaml").write_text(calibrated_text)
    return tmp_path / "t.yaml"
