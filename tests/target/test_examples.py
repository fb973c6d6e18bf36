import pytest
from harness import ROOT, source

from qplan.compiler import plan_model
from qplan.target import load_target

WITH_PRESETS = [path for path in sorted(ROOT.glob("examples/*.yaml")) if "preset:" in path.read_text()]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("config")
    LlamaConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=1).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("path", WITH_PRESETS, ids=lambda path: path.stem)
def test_an_example_plans_and_owns_up_to_its_estimates(path, config):
    target = load_target(path)
    summary = plan_model(source(config), target).summary.as_dict()
    assert all(summary["single_device"][name] for name in target.devices)
    for stage in summary["plan"]["decode"]:
        assert f"preset {target.devices[stage['device']].preset}, which only" in str(summary["assumptions"])
