"""Prefill on one back end and decode on another, as the planner's pins ask."""

import itertools

import numpy as np
import pytest
from harness import DEVICES, assert_close, compile_to, eager, plant
from sequences import Sequences, model, tokens

from qplan.data.plan import Search
from qplan.errors import MismatchError
from qplan.runtime import Bundle

OTHERS = [
    ("gemma2", "ort:2,ov", "ov:3,ort"),
    ("gemma2", "static_ov", "ort"),
    ("gpt2", "static_ort:3,ov", "ov:2,static_ort"),
]


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [*(("llama", *pair) for pair in itertools.product(DEVICES.values(), repeat=2)), *OTHERS],
)
def test_prefill_on_one_and_decode_on_the_other_matches_pytorch(name, prefill, decode, built):
    bundle = Bundle(built(name, Search(prefill=prefill, decode=decode)), slots=4)
    for phase, pin in (("prefill", prefill), ("decode", decode)):
        devices = [engine.stage.device for engine in bundle.pipeline.routes[phase]]
        assert devices == [part.partition(":")[0] for part in pin.split(",")]
    prompt = tokens(19, 0)
    answer = bundle.generate(prompt, max_new_tokens=8, ignore_eos=True, keep_logits=True)
    expected = eager(lambda x: model(name)(x).logits, [[*prompt, *answer.ids[:-1]]])[0][0, 18:]
    assert_close(np.asarray(answer.logits), expected)
    Sequences(name, bundle).wander(calls=12)


def test_a_static_stage_has_graphs_only_for_the_phases_that_it_serves(built):
    stages = Bundle(built("gpt2", Search(prefill=OTHERS[2][1], decode=OTHERS[2][2]))).manifest.stages
    graphs = [list(stage.options["graphs"]) for stage in stages if stage.device == "static_ort"]
    assert graphs == [["body.8"], ["body.1", "head"]]


def test_verification_catches_a_wrong_hand_over(hardware, decoder_folder, tmp_path, monkeypatch):
    negated = """
        sound = Engine.export_state
        Engine.export_state = lambda *given: {name: -part for name, part in sound(*given).items()}
    """
    plant(monkeypatch, "engines/base.py", negated)
    with pytest.raises(MismatchError, match="compiled stages differ"):
        compile_to(tmp_path, decoder_folder("gpt2"), Search(prefill="ort", decode="ov"), target=hardware())
