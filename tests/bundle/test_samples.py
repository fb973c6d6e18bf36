import numpy as np
import pytest
import zoo
from harness import ZOO, planned, qplan, refusal, source, target_with
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.compiler import plan_model
from qplan.data.request import Options
from qplan.errors import QplanError

ROWS = np.arange(240, dtype=np.float32).reshape(20, 12)


@pytest.fixture(scope="module")
def mlp():
    plan = planned(f"{ZOO}:Mlp", zoo.Mlp.inputs)
    return plan.model, plan.program


@pytest.fixture(scope="module")
def llama(decoder_folder):
    plan = plan_model(source(decoder_folder("llama")), target_with(), weights=True)
    return plan.model, plan.program


def gather(task, program, file, seed):
    return task.samples(program, file, seed)


def rows_of(cases):
    return {row.tobytes() for case in cases for array in case.values() for row in array}


def assert_held_out(samples):
    assert samples.report and samples.calibration and samples.probes
    assert not rows_of(samples.report) & rows_of([*samples.calibration, *samples.probes])


def test_the_built_in_text_is_dealt_out_without_overlap(llama):
    assert_held_out(gather(*llama, None, 0))


@pytest.mark.parametrize("array", [ROWS, ROWS[:2], ROWS.reshape(5, 4, 12), np.tile(ROWS[:5], (4, 1))])
def test_arrays_are_dealt_out_without_overlap(array, mlp, tmp_path):
    np.savez(tmp_path / "x.npz", x=array)
    assert_held_out(gather(*mlp, tmp_path / "x.npz", 0))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ROWS[:1]}, "1 distinct inputs"),
        ({"y": ROWS}, "no input `y`"),
        ({"x": ROWS[:, :5]}, "has the shape"),
        ({"x": ROWS * np.nan}, "holds NaN"),
        ({"x": np.where(ROWS % 12 == 3, np.inf, ROWS)}, "holds infinity"),
        ({"x": ROWS, "y": ROWS[:3]}, "same number"),
        ({"x": np.array([{}, {}])}, "cannot be read"),
        ({}, "it must hold x="),
    ],
)
def test_wrong_arrays_are_refused(arrays, message, mlp, tmp_path):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(QplanError, match=message):
        gather(*mlp, tmp_path / "x.npz", 0)


def test_one_sample_is_enough_to_verify_on(mlp, llama, tmp_path):
    """At fp32 nothing is calibrated, so nothing need be held out."""
    options, ids = Options(samples=tmp_path / "x.npz"), np.arange(9)[None]
    for (task, program), name, array in ((mlp, "x", ROWS[:1]), (llama, "input_ids", ids)):
        np.savez(options.samples, **{name: array})
        (case,) = task.real_cases(program, options, None)
        assert np.array_equal(*case.values(), array)
    np.savez(options.samples, x=ROWS[:0])
    with pytest.raises(QplanError, match=r"x\.npz: it gives the model no whole input"):
        mlp[0].real_cases(mlp[1], options, None)


def test_an_additive_mask_is_a_fair_sample(tmp_path):
    (file := tmp_path / "masked.py").write_text(
        "import torch\nclass Masked(torch.nn.Module):\n    def forward(self, x): return x.softmax(-1)\n"
    )
    plan = planned(f"{file}:Masked", zoo.Mlp.inputs)
    np.savez(tmp_path / "x.npz", x=np.where(ROWS % 12 == 3, -np.inf, ROWS))
    assert_held_out(gather(plan.model, plan.program, tmp_path / "x.npz", 0))


@settings(max_examples=60)
@given(data=st.data())
def test_any_file_gives_samples_or_one_message(data, mlp, llama, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "samples.npz"
    ids = np.arange(40).reshape(4, 10)
    model, arrays = data.draw(st.sampled_from([(mlp, {"x": ROWS}), (llama, {"input_ids": ids})]))
    np.savez(file, **arrays)
    damaged = bytearray(file.read_bytes())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(0, 255))
    file.write_bytes(data.draw(st.just(damaged) | st.binary() | st.text().map(str.encode)))
    try:
        assert_held_out(gather(*model, file, 0))
    except QplanError as error:
        assert str(error).startswith(str(file))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--weights", "int8", "--samples", "absent.npz"], "absent.npz: no such file"),
        (["--samples", __file__], "no tokenizer"),
        (["--weights", "int8", "--samples", __file__], "no tokenizer"),
        (["--weights", "int8", "--activations", "int8"], "add --samples"),
        (["--activations", "int8", "--weights", "int4", "--samples", __file__], "add --weights int8"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message, tmp_path):
    result = qplan("compile", f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0], "-o", tmp_path / "out", *options)
    assert message in refusal(result)
    assert not (tmp_path / "out").exists()
