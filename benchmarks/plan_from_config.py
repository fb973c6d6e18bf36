"""Times `qplan plan` on Llama-3.1-8B and -70B from their configs alone, as a Markdown table.

Each runs in a new process, so imports count. It exits with 1 if either peaks at 1.5 GiB or more, or if 70B
takes over three times the CPU seconds of 8B.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_BYTES, MOST_RATIO = 1.5 * 2**30, 3
_SHARED = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"Llama-3.1-8B": (4096, 14336, 32, 32), "Llama-3.1-70B": (8192, 28672, 80, 64)}
TARGET = """
devices:
  cpu: {backend: onnx, peak_flops: 800 GFLOP/s, bandwidth: 100 GB/s, memory: 320 GiB, tdp: 55 W}
  gpu0: &gpu {kind: gpu, backend: onnx, peak_flops: 70 TFLOP/s, bandwidth: 1 TB/s, memory: 48 GB, tdp: 300 W}
  gpu1: *gpu
  gpu2: *gpu
workload: {prompt_tokens: 512, new_tokens: 128, max_context: 2048, weights: fp16}
"""


def config(name: str) -> dict[str, object]:
    return _SHARED | dict(zip(_SIZES, MODELS[name], strict=True))


def measure(folder: Path, target: Path) -> tuple[float, float, int, int]:
    """Seconds, CPU seconds, peak resident bytes and layers."""
    command = [sys.executable, "-m", "qplan", "plan", str(folder), "--target", str(target), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{folder.name}: qplan plan failed")
    seconds, layers = time.perf_counter() - start, len(json.loads(output)["layers"])
    return seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss, layers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=Path, help="default: a CPU and three GPUs")
    given = parser.parse_args().target
    results = []
    print("| model | layers | seconds | CPU seconds | peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        Path(work, "target.yaml").write_text(TARGET)
        for name in MODELS:
            (folder := Path(work, name)).mkdir()
            (folder / "config.json").write_text(json.dumps(config(name)))
            seconds, cpu_s, peak, layers = measure(folder, (given or Path(work, "target.yaml")).resolve())
            print(f"| {name} | {layers} | {seconds:.1f} | {cpu_s:.1f} | {peak / 2**20:.0f} |", flush=True)
            results.append((cpu_s, peak))
    ratio = results[1][0] / results[0][0]
    print(f"\n70B takes {ratio:.2f} times the CPU seconds of 8B.")
    return int(ratio > MOST_RATIO or max(peak for _, peak in results) >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
