from dataclasses import replace

from pytest import approx

from qplan.backends import BACKENDS
from qplan.data.profile import Profile, Step
from qplan.data.target import Link, Pool, Workload
from qplan.planner.constants import (
    CONSTANTS,
    NETWORK_BYTES_S,
    PROCESS_BYTES,
    SERVER_BYTES,
    TOKENIZER_BYTES,
)
from qplan.planner.cost.memory import resident_bytes
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.topology import Topology

from .problems import GIB, MIB, decoder, dense, device, flops_of, target

ENGINE = BACKENDS["onnx"].costs.cpu_decoder


def predict(profile, hardware, **layers):
    return Predictor(profile, hardware).predict((tuple(layers.items()),))[0]


def test_the_tables_agree_with_a_roofline_summed_pass_by_pass():
    profile, cpu = decoder(2), device("a")

    def seconds(step):
        return ENGINE.stage_s + sum(
            ENGINE.operator_s
            + max(
                flops_of(layer, step, ENGINE) / (100e9 * ENGINE.compute_efficiency),
                layer.cost(step).bytes / (20e9 * ENGINE.bandwidth_efficiency),
            )
            for layer in profile.layers
        )

    prediction = predict(profile, target(cpu, workload=Workload(1100, 300, 2048)), a=6)
    first_s = seconds(Step(512, 0)) + seconds(Step(512, 512)) + seconds(Step(76, 1024))
    rest_s = sum(seconds(Step(1, 1100 + i)) for i in range(299))
    assert prediction.first_token_s == approx(first_s)
    assert prediction.per_token_s == approx(rest_s / 299, rel=1e-4)
    assert prediction.latency_s == approx(first_s + rest_s, rel=1e-4)


def test_an_unused_device_adds_its_idle_power():
    alone = predict(decoder(2), target(device("a")), a=6)
    beside = predict(decoder(2), target(device("a"), device("b", idle=3)), a=6)
    assert beside.energy_j == approx(alone.energy_j + 3 * alone.latency_s)
    assert beside.energy_above_idle_j == approx(alone.energy_above_idle_j)


def test_views_of_one_chip_cost_what_the_chip_does():
    views = [device(name, idle=0, pool="chip") for name in "abc"]
    shared = predict(decoder(2), target(*views, pools={"chip": Pool(idle_power_w=1)}), a=6)
    assert shared.energy_j == approx(predict(decoder(2), target(device("a")), a=6).energy_j)


def test_heat_and_a_pool_cap_throttle():
    cool = predict(decoder(2), target(device("a")), a=6)
    hot = predict(decoder(2), target(device("a", celsius=100)), a=6)
    assert (hot.energy_j, hot.power_w) == approx((cool.energy_j / 0.159, 20), rel=2e-3)
    capped = predict(decoder(2), target(device("a", pool="p"), pools={"p": Pool(power_w=5)}), a=6)
    assert (capped.energy_j, capped.power_w) == approx((cool.energy_j, 5))


def test_a_link_is_crossed_there_and_back():
    profile = Profile((dense("x", MIB), dense("y", MIB)), autoregressive=False)
    hardware = target(device("a"), device("b"))
    near = predict(profile, replace(hardware, links=(Link(("a", "b"), 1e18, 0),)), a=1, b=1)
    far = predict(profile, replace(hardware, links=(Link(("a", "b"), 4096, 0.25),)), a=1, b=1)
    assert far.latency_s - near.latency_s == approx(2 * 1.25)


def test_memory_counts_tied_weights_once_a_device():
    profile = decoder(1)
    hardware = target(device("a"), device("b"), workload=Workload(max_context=2048, concurrency=3))
    predictor, table = Predictor(profile, hardware), profile.layers[0].weights["table"]
    ends = predictor.footprints(((("a", 1), ("b", 2), ("a", 1)),))
    assert ends["a"].weights == table
    assert (ends["b"].cache, ends["b"].scratch) == (8192 * 2048 * 3, round(1.1 * 4096 * 512))
    assert predictor.footprints(((("a", 3), ("b", 1)),))["b"].weights == ends["a"].weights


def test_an_engines_copies_of_the_weights_count_on_a_cpu():
    profile = decoder(1)
    table, every = (
        profile.layers[0].weights["table"],
        sum(sum(x.weights.values()) for x in profile.layers[1:]),
    )

    def copies(backend, weights="fp32", kind="cpu"):
        chip = replace(device("a", kind=kind), backend_spec=BACKENDS[backend])
        predictor = Predictor(profile, target(chip, workload=Workload(max_context=64, weights=weights)))
        parts = predictor.footprints(((("a", 4),),))["a"]
        assert parts.weights == every and not parts.second_copy
        return parts.engine - resident_bytes(chip, profile)

    assert copies("tvm") == copies("openvino", kind="gpu") == 0
    assert copies("onnx") == table < copies("onnx", "int8") < copies("onnx", "int4")
    assert every < copies("openvino") < 1.4 * every


def test_a_tokenizer_counts_on_a_cpu_by_its_vocabulary():
    def more(kind, vocabulary):
        chip, profile = device("a", kind=kind), decoder(1)
        return resident_bytes(chip, replace(profile, vocabulary=vocabulary)) - resident_bytes(chip, profile)

    assert 20 * MIB < more("cpu", 50_000) == more("cpu", 100_000) / 2 < 30 * MIB
    assert more("gpu", 50_000) == 0


def test_the_cpus_of_one_pool_and_host_share_a_process():
    profile = replace(decoder(1), vocabulary=50_000)

    def engines(pool, host):
        chips = [replace(device(name, kind="cpu"), pool=pool) for name in "ab"]
        board = target(chips[0], replace(chips[1], host=host), pools={"soc": Pool()})
        parts = Predictor(profile, board).footprints(((("a", 2), ("b", 2)),))
        assert not any(each.second_copy for each in parts.values())
        return sum(each.engine for each in parts.values())

    assert engines(None, None) == engines("soc", "other")
    assert (
        engines(None, None) - engines("soc", None) == PROCESS_BYTES + SERVER_BYTES + 50_000 * TOKENIZER_BYTES
    )


def test_a_stage_pays_to_take_shared_cores_over():
    def per_token_s(threads, placement):
        chips = [replace(device(name, kind="cpu", pool="soc"), threads=threads) for name in "ab"]
        predictor = Predictor(decoder(1), target(*chips, pools={"soc": Pool(cores=2)}))
        return predictor.predict((placement,) * 2)[0].per_token_s

    split, whole = (("a", 2), ("b", 2)), (("a", 4),)
    assert per_token_s(2, split) - per_token_s(1, split) == approx(2 * CONSTANTS.turn_s)
    assert per_token_s(2, whole) == per_token_s(1, whole)


def test_routes():
    members = [device(name, pool="soc") for name in ("cpu", "npu")]
    others = [device("gpu", bandwidth=900e9), device("x", host="left"), device("y", host="right")]
    links = (Link(("cpu", "gpu"), 16e9, 1e-5), Link(("soc", "left"), 1e7, 1e-3))
    topology = Topology(target(*members, *others, pools={"soc": Pool(GIB)}, links=links))
    assert topology.routes["gpu", "npu"] == (16e9, 1e-5)
    assert topology.routes["cpu", "npu"] == (20e9, 0)
    assert topology.routes["gpu", "x"] == (1e7, 1e-3)
    assert topology.routes["x", "y"].bytes_s == NETWORK_BYTES_S
    assert "left and right" in topology.notes[0]


def test_a_trial_sets_the_times_and_the_formula_shares_them_among_layers_and_batches():
    profile, plain = decoder(4), target(device("a"), device("b"))
    tried = replace(plain, trials={("a", "onnx"): {"prefill": 2.0, "decode": 0.5}, ("b", "tvm"): {}})
    alone = predict(profile, tried, a=10)
    assert (alone.first_token_s, alone.per_token_s) == approx(
        (2 + CONSTANTS.token_s, 0.5 + CONSTANTS.token_s)
    )
    assert (alone.basis, predict(profile, tried, b=10)) == ("trial", predict(profile, plain, b=10))

    split = predict(profile, tried, a=5, b=5)
    assert (split.basis, split.rests_on) == ("datasheet", {"a": "trial", "b": "datasheet"})
    assert predict(profile, plain, a=5, b=5).per_token_s < split.per_token_s < alone.per_token_s / 2

    def batched(hardware):
        crowd = replace(hardware, workload=replace(hardware.workload, concurrency=32))
        return Predictor(profile, crowd).workflow.tables(32)[1].work["a"].seconds[-1]

    assert batched(tried) / batched(plain) == approx(
        alone.per_token_s / predict(profile, plain, a=10).per_token_s
    )


def test_each_engine_realises_its_own_share_of_a_cpus_integer_rate():
    def first_token_s(backend, gain):
        cpu = replace(
            device("a", bandwidth=1e13),
            backend_spec=BACKENDS[backend],
            peak_flops={"fp32": 1e10, "int8": gain * 1e10},
        )
        return predict(
            decoder(2), target(cpu, workload=Workload(max_context=1024, weights="int8")), a=6
        ).first_token_s

    onnx, openvino, tvm = (
        first_token_s(each, 1) / first_token_s(each, 4) for each in ("onnx", "openvino", "tvm")
    )
    assert 1 < onnx < openvino < tvm < 4


def test_convolutions_gain_from_the_integer_rate_only_with_integer_activations():
    def flops(activations):
        cpu = replace(device("a"), peak_flops={"fp32": 1e10, "int8": 4e10})
        return (
            4e10
            * CONSTANTS.rates_of(
                cpu, Workload(weights="int8", activations=activations), False, True
            ).compute_efficiency
        )

    assert flops("fp32") == approx(1e10 * BACKENDS["onnx"].costs.rates.compute_efficiency) and flops(
        "int8"
    ) > 2 * flops("fp32")
