"""The server for other networks, through Triton's client and against eager PyTorch."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
import zoo
from harness import (
    THREE_ENGINES,
    ZOO,
    assert_close,
    compile_to,
    eager,
    engines_of,
    executor_of,
    failing,
    hold_until,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import serving

import qplan
from qplan.runtime import Bundle
from qplan.runtime.format.manifest import InputEntry, Manifest
from qplan.runtime.inputs import feeds
from qplan.runtime.serving import kserve, shutdown

INFER = "/v2/models/tiny/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = compile_to(tmp_path_factory.mktemp("bundle"), f"{ZOO}:Residual", "ort,ov", zoo.Residual.inputs)
    with serving(Bundle(folder), queue=7) as running:
        yield running


def image(server, seed=0):
    manifest = server.bundle.manifest
    return feeds.sample(manifest, feeds.typical_sizes(manifest), seed)["x"]


def tensor(array, **changes):
    return {"name": "x", "datatype": "FP32", "shape": array.shape, "data": array.tolist(), **changes}


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_runs_a_vision_bundle(server, binary):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tiny", "1")
        (spec,), (output,) = map(client.get_model_metadata("tiny").get, ("inputs", "outputs"))
        x = image(server)
        given = [triton.InferInput(spec["name"], x.shape, spec["datatype"]).set_data_from_numpy(x, binary)]
        wanted = None if binary else [triton.InferRequestedOutput(output["name"], binary_data=False)]
        result = client.infer("tiny", given, outputs=wanted, request_id="7")
        assert_close(result.as_numpy(output["name"]), eager(zoo.Residual(), x)[0])
        assert result.get_response()["id"] == "7"
        with pytest.raises(triton.InferenceServerException, match="no model 'other'"):
            client.infer("other", given)


def test_clients_at_once_get_their_own_results(server):
    images = [image(server, seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda x: server.call(INFER, {"inputs": [tensor(x)]})[1], images))
    for x, reply in zip(images, replies, strict=True):
        (output,) = reply["outputs"]
        assert_close(np.float32(output["data"]).reshape(output["shape"]), eager(zoo.Residual(), x)[0])


def test_mlservers_requests_are_answered_in_kind(server):
    """As its NumpyRequestCodec writes one, with the headers that its own server passes on."""
    x, numpy = image(server), {"content_type": "np"}
    array = tensor(x, name="input-1", data=x.ravel().tolist(), parameters={**numpy, "headers": None})
    parameters = {**numpy, "headers": {"x-request-id": "7"}, "own": 1}
    wanted = [{"name": name, "parameters": numpy} for name in server.bundle.manifest.outputs]
    status, reply = server.call(INFER, {"parameters": parameters, "inputs": [array], "outputs": wanted})
    assert (status, reply["parameters"]) == (200, numpy)
    (output,) = reply["outputs"]
    assert_close(np.float32(output["data"]).reshape(output["shape"]), eager(zoo.Residual(), x)[0])


def test_mlservers_columns_and_nulls_are_vectors_and_nan():
    specs = [InputEntry("v", "float32", [2]), InputEntry("column", "float32", [2, 1])]
    column = {"datatype": "FP32", "shape": [2, 1], "data": [1.5, None]}
    body = {"parameters": {"content_type": "pd"}, "inputs": [{"name": s.name, **column} for s in specs]}
    text = bytearray(json.dumps(body).encode())
    _, arrays = kserve._read(Manifest(specs, {}, [], None, [], {}, {}), text, len(text))
    np.testing.assert_equal(arrays, {"v": np.float32([1.5, np.nan]), "column": np.float32([[1.5], [np.nan]])})


def test_a_server_that_stops_answers_those_that_wait(server, monkeypatch, capfd):
    monkeypatch.setattr(shutdown, "GRACE_S", 0.1)
    bundle, free = Bundle(server.bundle.folder), threading.Event()
    hold_until(monkeypatch, free, engines_of(bundle)[0])
    with serving(bundle) as stopping:
        waiting = [stopping.send(INFER, {"inputs": [tensor(image(server))]}) for _ in range(3)]
        stopping.until("qplan_accepted", 3)
    free.set()
    bundle.close()
    for reply in (connection.getresponse() for connection in waiting):
        assert reply.status == 503 and "shutting down" in json.load(reply)["error"]
    assert capfd.readouterr().err == ""


class Rows(torch.nn.Module):
    def forward(self, x, i):
        return x[i] * 2


def test_an_input_that_fails_a_check_in_the_graph_is_the_clients_fault(tmp_path):
    options = {"target": THREE_ENGINES, "split": "ort", "lock": None, "output": tmp_path / "build"}
    built = qplan.compile(Rows(), {"x": "float32[8,2]", "i": "int64[1]"}, **options)
    with serving(Bundle(built.path)) as own:
        for row, status in ((7, 200), (8, 400)):
            given = [tensor(np.ones((8, 2))), tensor(np.array([row]), name="i", datatype="INT64")]
            assert (own.call(INFER, {"inputs": given})[0], own.metric("qplan_up")) == (status, 1)


def test_readiness_follows_the_stages(server):
    with failing(engines_of(server.bundle)[1]):
        assert server.call(INFER, {"inputs": [tensor(image(server))]})[0] == 503
        assert [server.call(f"/v2/health/{path}")[0] for path in ("live", "ready")] == [200, 503]
    assert server.call("/v2/health/ready")[0] == 200


def test_a_request_that_is_held_up_does_not_hold_up_health(server, monkeypatch):
    cooled = threading.Event()
    hold_until(monkeypatch, cooled, executor_of(server.bundle), "submit_forward")
    waiting = server.send(INFER, {"inputs": [tensor(image(server))]})
    server.until("qplan_accepted", 1)
    assert server.call("/v2/health/live")[0] == 200
    cooled.set()
    assert waiting.getresponse().status == 200


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "y"}, "no input `y`"),
        ({"shape": [1], "data": [1]}, "has the shape"),
        ({"datatype": "BYTES"}, "must be one of"),
        ({"datatype": "INT64"}, "values of the type INT64"),
        ({"shape": [1], "data": [1e300]}, "values of the type FP32"),
        ({"data": [[1], 2]}, "values of the type FP32"),
        ({"shape": [2**30] * 9, "parameters": {"binary_data_size": 4}}, "0 bytes are left"),
        ({"parameters": {"content_type": "base64"}}, "must be np"),
        ({"parameters": {"shared_memory_region": "in"}}, "not supported"),
        ({"shape": [1], "data": [None]}, "values of the type FP32"),
    ],
)
def test_refusals(server, changes, message):
    status, reply = server.call(INFER, {"inputs": [tensor(image(server), **changes)]})
    assert status == 400 and message in reply["error"]


@settings(max_examples=50)
@given(
    st.dictionaries(
        st.sampled_from(["name", "shape", "datatype", "data", "parameters"]),
        st.recursive(
            st.none() | st.integers() | st.floats() | st.sampled_from(["x", "BOOL"]), st.lists, max_leaves=4
        ),
        min_size=1,
    )
)
def test_any_tensor_gets_a_400(server, changes):
    assert server.call(INFER, {"inputs": [{**tensor(np.zeros(2)), **changes}]})[0] == 400


def test_metrics_hold_temperatures_and_energy(server, monkeypatch):
    monkeypatch.setattr(type(executor_of(server.bundle)), "temperatures", {"ort": 61.5})
    before = server.metric("qplan_energy_joules_total")
    assert server.metric("qplan_energy_joules_total") == before  # nothing runs
    server.call(INFER, {"inputs": [tensor(image(server))]})
    assert server.metric("qplan_energy_joules_total") > before
    assert server.metric('qplan_temperature_celsius{device="ort"}') == 61.5
