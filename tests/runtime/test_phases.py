"""Bundles whose prompts and decoding run on different stages."""

import functools
import json
import shutil

import numpy as np
import pytest
import zoo
from harness import assert_close, before_each, compile_to, eager, engines_of, executor_of

from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines import Chunk

SLOTS = 3


@functools.cache
def model():
    return zoo.decoder("llama")


def joined(folder, prefill, decode):
    """A bundle with the prefill stages of one and the decode stages of another."""
    first, second = (json.loads((part / "manifest.json").read_text()) for part in (prefill, decode))
    shutil.copytree(prefill, folder, dirs_exist_ok=True)
    shutil.copytree(decode / "stages", folder / "stages", dirs_exist_ok=True)
    first["stages"] = list({stage["name"]: stage for stage in first["stages"] + second["stages"]}.values())
    first["phases"]["decode"] = second["phases"]["decode"]
    (folder / "manifest.json").write_text(json.dumps(first))
    return folder


@pytest.fixture(scope="module", params=["nothing shared", "a shared stage"])
def folder(request, decoder_bundle, decoder_folder, tmp_path_factory):
    if request.param == "nothing shared":
        parts = [decoder_bundle("llama", split) for split in ("ort,ov,tvm", "ort")]
    else:
        splits = ("ort:3,ov", "ort:3,tvm")
        parts = [compile_to(tmp_path_factory.mktemp("part"), decoder_folder("llama"), s) for s in splits]
    return joined(tmp_path_factory.mktemp("phases"), *parts)


def record(monkeypatch, bundle, call):
    """The names of the stages that get this call, as they get it."""
    names = []
    for engine in engines_of(bundle):
        before_each(monkeypatch, engine, call, lambda *_, name=engine.stage.name: names.append(name))
    return names


def test_any_order_of_calls_matches_pytorch(folder):
    executor, random = executor_of(Bundle(folder, slots=SLOTS)), np.random.default_rng(0)
    held = [[] for _ in range(SLOTS)]
    for _ in range(90):
        slot, other = random.permutation(SLOTS)[:2].tolist()
        call = random.choice(["step", "fork", "copy", "free"], p=[0.76, 0.1, 0.1, 0.04])
        if call == "step":
            position = max(0, len(held[slot]) - int(random.choice([0, 0, 1, 5])))
            ids = random.integers(0, zoo.VOCABULARY, random.integers(1, 5)).tolist()
            held[slot] = held[slot][:position] + ids
            phase = random.choice(["prefill", "decode"])
            found = executor.step(ids, [Chunk(slot, position, len(ids), len(ids))], phase)
            assert_close(found, eager(lambda x: model()(x).logits, [held[slot]])[0][0, position:])
        elif call == "fork":
            executor.fork(other, slot)
            held[slot] = held[other]
        elif call == "copy":
            state = executor.export_state(other)
            assert {rows.shape[1] for rows in state.values()} == {len(held[other])}
            executor.import_state(slot, state, len(held[other]))
            held[slot] = held[other]
        else:
            executor.free(slot)
            held[slot] = []


def test_each_phase_runs_its_own_stages_and_state_moves_once(folder, monkeypatch):
    bundle = Bundle(folder)
    prefill, decode = bundle.manifest.phases["prefill"], bundle.manifest.phases["decode"]
    assert sorted(engine.stage.name for engine in engines_of(bundle)) == sorted({*prefill, *decode})
    steps, imports = (record(monkeypatch, bundle, call) for call in ("step", "import_state"))
    bundle.generate([5, 6, 7], max_new_tokens=4, ignore_eos=True)
    assert steps == prefill + 3 * decode
    assert imports == [name for name in decode if name not in prefill]


def test_tokens_that_the_other_phase_discarded_cannot_be_continued(folder):
    executor = executor_of(Bundle(folder))
    executor.step([5, 6, 7, 8, 9], [Chunk(0, 0, 5)])
    executor.step([4], [Chunk(0, 1, 1)])
    with pytest.raises(BundleError, match="does not continue the 2 tokens"):
        executor.step([3, 3], [Chunk(0, 5, 2)])
