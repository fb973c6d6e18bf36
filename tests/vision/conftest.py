import functools

import pytest
import vision_models
from fleet import loopback, write_target

from qplan.data.plan import Search

_DEVICES = {
    "ort": {"backend": "onnx"},
    "ov": {"backend": "openvino"},
    "tvm": {"backend": "tvm"},
    "npu": {"backend": "openvino", "runs_on": "CPU", "kind": "npu", "static_shapes": True, "chunk": 8},
}
_WORKLOAD = {"prompt_tokens": 16, "new_tokens": 8, "max_context": 256}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By family, the folder of its model and its processor."""
    return functools.cache(lambda family: vision_models.saved(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Writes one of the three back ends and a stand-in for an NPU, with these settings of the workload."""

    def write(**workload):
        path = tmp_path_factory.mktemp("target") / "edge.yaml"
        return write_target(path, {}, _DEVICES, workload=_WORKLOAD | workload)

    return write


@pytest.fixture(scope="session")
def built(saved, target, compile_once):
    """By family and the splits of its tower and its decoder, a bundle. Tests must not change it."""

    @functools.cache
    def build(family, tower, decoder, **workload):
        search = Search(prefill=tower, decode=decoder)
        return compile_once(saved(family), search, target=target(**workload), kl=10.0)

    return build


@pytest.fixture(scope="session")
def on_workers(saved, compile_once, tmp_path_factory):
    """Qwen3-VL with its tower and its decoder each cut over two workers. Either may be lost."""
    home, hosts = tmp_path_factory.mktemp("workers"), loopback("left", "right")
    devices = {host[0]: {"host": host, "backend": "onnx"} for host in hosts}
    path = write_target(home / "edge.yaml", hosts, devices, survive_failures=1, workload=_WORKLOAD)
    return compile_once(saved("qwen3_vl"), Search(prefill="l,r", decode="r,l"), target=path)
