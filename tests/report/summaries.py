"""Seeded, made-up summaries, in shapes that no small model has."""

import random
from itertools import pairwise

from qplan.data.saved import parse_summary

# Markup, a quote to leave an attribute, a template, a terminal's escape, a turn to right-to-left, half a
# character, wide characters, and a word that cannot wrap.
HOSTILE = (
    "<img src=x onerror=alert(1)></title></style></svg>\"'>{{7*7}}[bold]\x1b[2J\u202e\udc80模型🙂" + "W" * 120
)


def summary(**shape):
    return parse_summary(saved(**shape))


def saved(devices=4, layers=26, decoder=True, front=12, built=True, text="", seed=0):
    """As JSON. `text` is added to every string that a user can choose."""
    rng = random.Random(seed)
    names = [f"{('cpu', 'igpu', 'npu', 'gpu')[i % 4]}{i // 4 or ''}{text}" for i in range(devices)]
    phases = ["prefill", "decode"] if decoder else ["forward"]
    roofs = {name: (10 ** rng.uniform(10, 14), 10 ** rng.uniform(9.5, 12)) for name in names}
    used = names[:-1] or names

    def plan():
        return {phase: stages(rng.sample(used, min(layers, len(used)))) for phase in phases}

    def stages(order):
        edges = [0, *sorted(rng.sample(range(1, layers), len(order) - 1)), layers]
        spans = zip(order, pairwise(edges), strict=True)
        return [{"device": name, "backend": "onnx", "layers": list(span)} for name, span in spans]

    def prediction(seconds, joules):
        return {
            "first_token_s": seconds / 10 if decoder else None,
            "per_token_s": seconds / 70 if decoder else None,
            "latency_s": seconds,
            "energy_j": joules,
            "energy_above_idle_j": joules * 0.8,
            "power_w": joules / seconds,
            "memory_bytes": dict.fromkeys(used, 2**28),
            "basis": "datasheet",
            "handover_s": seconds / 500 if decoder else 0.0,
            "requests_per_s": 2 / seconds,
            "temperature_c": {name: rng.uniform(35, 90) for name in used},
        }

    def score(index, phase):
        moved = 1e7 * (1 + 3 * (index % 2))
        flops = moved * (1 if phase == "decode" else 200) * bool(index or layers == 1)
        return {
            "flops": flops,
            "bytes": moved,
            "dasi": {name: min(1, flops / moved * rate / peak) for name, (peak, rate) in roofs.items()},
            "seconds": {name: max(flops / peak, moved / rate) / 0.8 for name, (peak, rate) in roofs.items()},
        }

    def alternative(seconds, joules, *missed):
        return {"plan": plan(), "prediction": prediction(seconds, joules), "missed": list(missed)}

    efficient = [alternative(1 + i / 8, 10 + 30 / (1 + i)) for i in range(front)]
    chosen = efficient[front // 3]
    alone = {name: prediction(rng.uniform(1.5, 30), rng.uniform(20, 200)) for name in names}
    parts = {"weights": 2**29, "cache": 2**26, "scratch": 2**24, "engine": 2**26, "second_copy": 2**27}
    planned = {
        "model": f"made-up{text}",
        "workload": {
            "weights": "int8",
            "activations": "fp32",
            **({"prompt_tokens": 128, "new_tokens": 64, "max_context": 2048} if decoder else {}),
            **({} if decoder else {"inputs": [f"x{text}=float32[1,3,224,224]"]}),
        },
        "objective": "balanced",
        "limits": {"latency_s": 2.0, "power_w": 20.0},
        "devices": {
            name: {
                "kind": "cpu",
                "preset": None,
                "peak_flops": peak,
                "bandwidth_bytes_s": rate,
                "memory_bytes": 2 ** (30 + i % 3),
                "pool": f"package{text}" if i < 2 else None,
                "max_temperature_c": 95,
                "static_shapes": i == 2,
                "thermal_resistance_c_w": 1.5 if i else None,
            }
            for i, (name, (peak, rate)) in enumerate(roofs.items())
        },
        "pools": {f"package{text}": {"memory_bytes": 2**31}},
        "plan": chosen["plan"],
        "prediction": chosen["prediction"],
        "single_device": {names[0]: chosen["prediction"]} if devices == 1 else {**alone, names[1]: None},
        "memory": dict.fromkeys(used, parts),
        "unused": {name: f"it is slow{text}" for name in names if name not in used},
        "front": efficient,
        "rejected": [alternative(0.8 + i / 20, 45 - i, f"power over 20 W{text}") for i in range(front // 5)],
        "layers": [
            {"name": f"layers.{i // 2}.{('attn', 'mlp')[i % 2]}{text}", **{p: score(i, p) for p in phases}}
            for i in range(layers)
        ],
        "trials": {},
        "notes": [f"a note{text}"],
    }
    return {**planned, **_measurements(planned, text)} if built else planned


def _measurements(planned, text):
    device = next(iter(planned["devices"]))
    timed = {phase: {"seconds": 0.0123, "noise_s": 0.0004} for phase in planned["plan"]}
    stage = {"stage": f"{device}.0-1", "device": device, "built_for": f"NPU{text}", "ran_on": "CPU"}
    draft = {"model": f"small{text}", "plan": planned["plan"], "prediction": planned["prediction"]}
    return {
        "trials": {device: {"layers_tried": 1, "engines": {"tvm": {"phases": timed, "request_s": 0.8}}}},
        "verification": {
            "checked": "160 tokens",
            "error": 3.1e-6,
            "tolerance": 1e-3,
            "reference": "PyTorch",
            "stages": [{**stage, "how": how} for how in ("itself", "same file on the CPU", "twin")],
        },
        "quality": {
            "data": f"samples.txt{text}",
            "cases": 4,
            "calibrated": False,
            "relative_error": 0.011,
            "output": f"logits{text}",
            "predictions": 512,
            "kl": 0.00123,
            "top1": 0.985,
            "kl_limit": 1.0,
        },
        "quantisation": {
            "weight_bytes": 2**27,
            "fp32_weight_bytes": 2**29,
            "bytes_by_precision": {"int8": 2**27},
            "kept": [{"name": f"head{text}", "precision": "fp16", "reason": "it is sensitive"}],
            "integer_activations": 0,
        },
        **({"draft": draft} if "decode" in planned["plan"] else {}),
    }


SHAPES = {
    "laptop": {},
    "smallest": {"devices": 1, "layers": 1, "decoder": False, "front": 1, "built": False},
    "vision": {"devices": 2, "layers": 9, "decoder": False, "front": 3},
    "largest": {"devices": 16, "layers": 200, "front": 40},
    "hostile": {"text": HOSTILE, "layers": 6},
}
