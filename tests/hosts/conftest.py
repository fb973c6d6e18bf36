import pytest
from fleet import Fleet, loopback, write_target
from harness import compile_to

from qplan.runtime import Bundle


@pytest.fixture(scope="session")
def pair(decoder_folder, tmp_path_factory):
    """A decoder split over two workers, either of which may be lost."""
    home = tmp_path_factory.mktemp("pair")
    devices = {"a": {"host": "left", "backend": "onnx"}, "b": {"host": "right", "backend": "tvm"}}
    target = write_target(home / "edge.yaml", loopback("left", "right"), devices, survive_failures=1)
    return compile_to(home / "bundle", decoder_folder("llama"), "a,b", target=target)


@pytest.fixture(scope="session")
def trio(decoder_folder, tmp_path_factory):
    """A group on three workers, any of which may be lost. A device's sensor is a file beside the bundle."""
    home, hosts = tmp_path_factory.mktemp("trio"), loopback("left", "middle", "right")
    devices = {}
    for name, host in zip("abc", hosts, strict=True):
        (home / name).write_text("40000")
        devices[name] = {"host": host, "backend": "tvm", "max_temperature": 100, "sensor": str(home / name)}
    target = write_target(home / "edge.yaml", hosts, devices, survive_failures=1)
    return compile_to(home / "bundle", decoder_folder("llama"), "a+b+c", target=target)


@pytest.fixture(scope="session")
def alone(decoder_bundle):
    """The same decoder in one process."""
    return Bundle(decoder_bundle("llama", "ort"))


@pytest.fixture(scope="module")
def running(pair):
    with Fleet(pair) as fleet:
        yield fleet


@pytest.fixture
def fleet(running):
    running.mend()
    return running
