import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from qplan.errors import QplanError
from qplan.target.catalogue import catalogue, presets
from qplan.target.catalogue.schema import SourcedFigure

DOCS = Path(__file__).parents[2] / "docs/targets.md"
GIB = 2**30


@pytest.mark.parametrize("name", presets())
def test_a_preset_alone_is_a_whole_target(load, measurements, name):
    target = load(f"devices: {{it: {{preset: {name}}}}}")
    device, preset = target.devices["it"], presets()[name]
    assert (device.preset, device.kind, device.plan_only) == (name, preset.part.kind, preset.part.plan_only)
    assert 0 < device.idle_power_w < device.tdp_w
    assert "only estimates" in target.notes[0]
    assert not re.search("assumed.*(tdp|idle_power|max_temperature)", " ".join(target.notes))
    assert not measurements and not target.pools
    assert (f"needs {preset.chip.system}" in " ".join(target.notes)) == (not preset.part.plan_only)


@pytest.mark.parametrize(
    ("name", "precision", "published"),
    [("rtx-pro-5000", "fp32", 65e12), ("rtx-3090", "fp32", 35.6e12), ("rtx-3090", "fp16", 71e12)],
)
def test_a_cards_rate_is_its_makers(name, precision, published):
    assert presets()[name].spec.peak_flops[precision] == pytest.approx(published, rel=0.002)


def test_every_figure_has_an_origin_and_every_source_a_use():
    figures = [figure for p in presets().values() for figure in (p.rates | p.figures).values()]
    assert {name for figure in figures for name in figure.cited} == set(catalogue().sources)
    for origin in ({}, {"source": "n100", "estimate": "a guess"}):
        with pytest.raises(ValidationError, match="either its source"):
            SourcedFigure(value="6 W", **origin)


def test_the_docs_list_exactly_these_chips():
    def parts(chip, plan_only):
        return ", ".join(name for name, part in chip.parts.items() if bool(part.plan_only) == plan_only)

    chips = catalogue().chips.items()
    rows = "".join(f"| `{name}` | {parts(chip, False)} | {parts(chip, True)} |\n" for name, chip in chips)
    assert f"|---|\n{rows}\n" in DOCS.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("entry", "preset"),
    [
        ("a: {preset: Raspberry Pi 5}", "raspberry-pi-5-cpu"),
        ("a: {preset: jetson_orin_nano}", "jetson-orin-nano-igpu"),
        ("a: {preset: pixel-8, kind: npu}", "pixel-8-npu"),
        ("phone-gpu: {preset: pixel-8-pro}", "pixel-8-pro-igpu"),
        ("a: {preset: Intel N100 GPU}", "intel-n100-igpu"),
        ("a: {preset: RTX3090}", "rtx-3090"),
    ],
)
def test_names(load, entry, preset):
    assert [device.preset for device in load(f"devices: {{{entry}}}").devices.values()] == [preset]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("a: {preset: rtx-3009}", "devices.a.preset: .* did you mean rtx-3090"),
        ("npu: {preset: raspberry-pi-5}", "has no npu; use raspberry-pi-5-cpu or"),
        ("a: {preset: rtx-3090, backend: openvino}", "devices.a.backend: .* use onnx or tvm"),
        ("a: {preset: rtx-3090, chunk: 8}", "devices.a.chunk: only a static"),
    ],
)
def test_refusals(load, entry, message):
    with pytest.raises(QplanError, match=message):
        load(f"devices: {{{entry}}}")


def test_stated_keys_win_and_are_no_longer_estimates(load):
    target = load("""
devices:
  gpu: {preset: rtx-3090, backend: tvm, peak_flops: {fp16: 71 TFLOPS}, idle_power: 0, max_temperature: 80}
  pi: {preset: raspberry-pi-5, memory: 16 GiB, threads: 2}
  npu: {preset: orange-pi-5-pro, runs_on: CPU, static_shapes: false}
""")
    gpu, pi, npu = target.devices.values()
    assert (gpu.runs_on, gpu.idle_power_w) == ("cuda", 0)
    assert (gpu.peak_flops["fp16"], gpu.peak_flops["fp32"]) == (71e12, 35.58e12)
    assert target.notes[0] == "devices.gpu: preset rtx-3090, which only estimates peak_flops (int8, int4)"
    assert (pi.memory_bytes, pi.peak_flops["fp32"], pi.arch) == (16 * GIB, 77e9, "aarch64-v8.2-dotprod")
    assert (npu.plan_only, npu.static_shapes, npu.runs_on) == (None, False, "llvm")


def test_parts_of_a_chip_share_it_on_one_host_only(load):
    target = load("""
hosts: {far: {address: "127.0.0.1:7101"}}
devices:
  cpu: {preset: raspberry-pi-5}
  gpu: {preset: raspberry-pi-5, memory: 1 GiB}
  other: {preset: raspberry-pi-5, host: far}
  a: {preset: rtx-3090}
  b: {preset: rtx-3090}
""")
    cpu, gpu, *others = target.devices.values()
    (pool,) = target.pools.values()
    assert cpu.pool == gpu.pool and not any(device.pool for device in others)
    assert (pool.memory_bytes, pool.bandwidth_bytes_s, pool.power_w) == (8 * GIB, 17e9, 13.8)
    assert (cpu.memory_bytes, gpu.memory_bytes) == (8 * GIB, GIB)
    assert pool.idle_power_w + cpu.idle_power_w + gpu.idle_power_w == others[0].idle_power_w == 2.8


@pytest.mark.parametrize("gibibytes", [4, 128])
@pytest.mark.parametrize("form", ["memory: {} GiB}}", "pool: soc}}\npools: {{soc: {{memory: {} GiB}}}}"])
def test_the_memory_of_a_chip_is_stated_once(load, form, gibibytes):
    chip = "preset: core-ultra-9-285hx"
    target = load(f"devices:\n  npu: {{{chip}}}\n  cpu: {{{chip}, {form.format(gibibytes)}")
    npu, cpu = target.devices.values()
    assert {cpu.memory_bytes, npu.memory_bytes, target.pools[npu.pool].memory_bytes} == {gibibytes * GIB}
    assert (npu.bandwidth_bytes_s, target.pools[cpu.pool].bandwidth_bytes_s) == (50e9, 102.4e9)
    assert "memory" not in target.notes[0] + target.notes[1]


def test_a_pool_with_other_hardware_does_not_become_the_memory_of_the_chip(load):
    target = load("""
pools: {supply: {power: 200 W}}
devices:
  cpu: {preset: intel-n100, pool: supply}
  gpu: {preset: rtx-3090, pool: supply}
""")
    cpu, gpu = target.devices.values()
    assert target.pools["supply"].memory_bytes is None
    assert (cpu.tdp_w, cpu.bandwidth_bytes_s, gpu.bandwidth_bytes_s) == (6, 38.4e9, 935.8e9)


@pytest.mark.parametrize("name", presets())
def test_every_preset_leaves_room_for_the_system_and_says_so(load, name):
    target = load(f"devices: {{it: {{preset: {name}}}}}")
    device = target.devices["it"]
    assert 0.75 * device.memory_bytes <= device.usable_bytes <= device.memory_bytes - GIB // 2
    assert "state reserved_memory" in " ".join(target.notes)


@pytest.mark.parametrize(
    ("stated", "usable"),
    [
        ("memory: 4 GiB", 3.5),
        ("memory: 1 GiB", 0.75),
        ("reserved_memory: 0", 8),
        ("reserved_memory: 3 GiB", 5),
    ],
)
def test_the_system_takes_its_room_once_from_the_memory_that_the_board_has(load, stated, usable):
    cpu = f"cpu: {{preset: raspberry-pi-5, {stated}}}"
    assert load(f"devices: {{{cpu}}}").devices["cpu"].usable_bytes == usable * GIB
    target = load(f"devices: {{gpu: {{preset: raspberry-pi-5, memory: 0.5 GiB}}, {cpu}}}")
    (pool,), (gpu, cpu) = target.pools.values(), target.devices.values()
    assert (pool.usable_bytes, cpu.usable_bytes, gpu.usable_bytes) == (usable * GIB, usable * GIB, GIB / 2)


def test_a_reserve_must_leave_some_memory(load):
    with pytest.raises(QplanError, match=r"devices\.a\.reserved_memory: 8 GiB leaves nothing"):
        load("devices: {a: {preset: raspberry-pi-5, reserved_memory: 8 GiB}}")
    with pytest.raises(QplanError, match=r"devices\.cpu\.reserved_memory: 9 GiB leaves nothing"):
        load(
            "devices: {gpu: {preset: raspberry-pi-5}, cpu: {preset: raspberry-pi-5, reserved_memory: 9 GiB}}"
        )
    with pytest.raises(QplanError, match=r"pools\.p\.reserved_memory: it is a part of `memory`"):
        load(
            "pools: {p: {reserved_memory: 1 GiB}}\n"
            "devices: {a: {preset: rtx-3090, pool: p}, b: {preset: intel-n100, pool: p}}"
        )
