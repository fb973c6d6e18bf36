"""The schemas against the real readers."""

import copy
import importlib.resources
import json
import re

import jsonschema
import pytest
from harness import ROOT, qplan
from ruamel.yaml import YAML

from qplan.errors import QplanError
from qplan.report.reading import read_summary
from qplan.report.schemas import NAMES
from qplan.runtime import BundleError
from qplan.runtime.format.manifest import read_manifest
from qplan.target import probe_yaml, quantities, schema
from qplan.target.document import read_document
from qplan.target.editing import write_calibration


def validator(name):
    printed = json.loads(qplan("schema", name).stdout)
    jsonschema.Draft202012Validator.check_schema(printed)
    return jsonschema.Draft202012Validator(printed)


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """For a target's text: whether the schema takes it, and whether the reader does."""
    path, check = tmp_path_factory.mktemp("target") / "edge.yaml", validator("target")

    def judge(text):
        path.write_text(text, encoding="utf-8")
        valid = check.is_valid(YAML(typ="safe").load(text))
        try:
            schema.validate(*read_document(path, named=schema.NAMED))
        except QplanError:
            return valid, False
        return valid, True

    return judge


@pytest.mark.parametrize("name", NAMES)
def test_the_shipped_file_is_current(name):
    shipped = importlib.resources.files("qplan.report.schemas") / f"{name}.schema.json"
    assert shipped.read_text() == qplan("schema", name).stdout, f"run: qplan schema {name} > {shipped}"


def test_every_target_of_the_project_is_valid(verdicts):
    files = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("tests/**/*.yaml")]
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    blocks = [
        text for text in re.findall(r"```yaml\n(.*?)```", pages, re.S) if re.search("(?m)^devices:", text)
    ]
    assert files and blocks
    for text in (*(file.read_text() for file in files), *blocks, probe_yaml()):
        assert verdicts(text) == (True, True), text


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        ("devices: {a: }", True),
        ("devices: {a: {peak_flops: {fp32: 1 TFLOPS, int8: 4 TOPS}, lacks: embedding}}", True),
        ("devices: {a: {memory: 8000000000, idle_power: 0, ambient: -5 °C}}", True),
        ("workload: {inputs: {x: 'float32[1]'}}", True),
        ("objective: {energy: 0.5, latency: 0.5}", True),
        ("x-anchors: [1]", True),
        ("limits: {latency: 10 µs}", True),
        ("devices: {a: {condition: {clock: 80%, battery: 0.5}}}", True),
        ("devices: {a: {condition: {clock: 80}}}", False),
        ("devices: {}", False),
        ("devices: {a: {bandwith: 1 GB/s}}", False),
        ("devices: {a: {memory: 8}}", False),
        ("devices: {a: {memory: 8 W}}", False),
        ("devices: {a: {threads: 0}}", False),
        ("devices: {a: {backend: torch}}", False),
        ("devices: {a: {peak_flops: {fp64: 1 TFLOPS}}}", False),
        ("hosts: {left: {}}", False),
        ("links: [{between: [a], bandwidth: 1 Gbit/s}]", False),
        ("limits: {latency: 20}", False),
        ("limits: {power: -1}", False),
        ("objective: fastest", False),
        ("version: 99", False),
    ],
)
def test_the_target_schema_and_the_reader_agree(line, valid, verdicts):
    assert verdicts(line if line.startswith("devices") else f"devices: {{a: {{}}}}\n{line}") == (valid, valid)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_calibration_that_is_written_again_stays_valid(as_json, verdicts, tmp_path):
    text = max(ROOT.glob("tests/formats/*/calibrated.yaml")).read_text(encoding="utf-8")
    (path := tmp_path / "edge.yaml").write_text(json.dumps(YAML(typ="safe").load(text)) if as_json else text)
    write_calibration(path, path, [])
    assert verdicts(path.read_text()) == (True, True)


def test_every_unit_is_in_its_pattern():
    patterns = {
        d["description"]: d["pattern"] for d in validator("target").schema["$defs"].values() if "pattern" in d
    }
    for dimension in (each for each in vars(quantities).values() if isinstance(each, quantities.Dimension)):
        pattern = patterns[f"A {dimension.noun}, such as 8 {dimension.usual[0]}"]
        assert all(re.search(pattern, f"1.5 {unit}") for unit in (*dimension.units, *dimension.usual))
        assert not re.search(pattern, "1.5 furlongs")


def test_the_manifest_schema_and_the_readers_agree(decoder_bundle, tmp_path):
    manifest = json.loads((decoder_bundle("llama", "ort,ov,tvm") / "manifest.json").read_text())
    check = validator("manifest")

    def is_read(data):
        (tmp_path / "manifest.json").write_text(json.dumps(data))
        try:
            return bool(read_manifest(tmp_path) and read_summary(tmp_path))
        except (BundleError, QplanError):
            return False

    check.validate(manifest)
    assert is_read({**manifest, "later": 1}) and check.is_valid({**manifest, "later": 1})
    for key in manifest:
        for changed in ({k: v for k, v in manifest.items() if k != key}, {**manifest, key: [[]]}):
            assert check.is_valid(changed) == is_read(changed) or key == "qplan", key
    for outer, key, value in (("decoder", "new_tokens", 0), ("prediction", "latency_s", -1)):
        changed = copy.deepcopy(manifest)
        changed[outer][key] = value
        assert not check.is_valid(changed) and not is_read(changed)
