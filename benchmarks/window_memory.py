"""What a sliding window saves: a long sequence's planned and measured cache memory, as a Markdown table.

The model has random weights and Gemma 3 1B's attention: 26 blocks with one KV head of 256, of which every
sixth sees the whole context and the others 512 tokens. All else is small, so that a long prompt is quick.

It measures the resident memory of a process that runs only the bundle. "Freed" is what ending the sequence
gives back. "Grown" is what reading it took, which includes the rows of the rope tables that it touched.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from shell import run

MIB = 2**20
MEASURE = """
import json, re, runpy, sys
import numpy as np

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

pipeline, tokens = runpy.run_path(sys.argv[1] + "/run.py")["load"](1).pipeline, int(sys.argv[2])
ids = np.random.default_rng(0).integers(0, pipeline.vocabulary, tokens).tolist()
pipeline.prefill(0, ids[:512])  # touches the weights, and sizes the scratch of a whole chunk
pipeline.free(0)
empty = resident("VmRSS")
pipeline.prefill(0, ids)
full, peak = resident("VmRSS"), resident("VmHWM")
pipeline.free(0)
print(json.dumps({"grown": full - empty, "freed": full - resident("VmRSS"), "peak": peak}))
"""


def save_model(folder: Path, blocks: int, tokens: int) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Gemma3TextConfig(
        num_hidden_layers=blocks,
        sliding_window=512,
        num_key_value_heads=1,
        head_dim=256,
        max_position_embeddings=tokens,
        num_attention_heads=1,
        hidden_size=32,
        intermediate_size=64,
        vocab_size=256,
    )
    transformers.Gemma3ForCausalLM(config).save_pretrained(folder)


def measure(backend: str, cache: str, tokens: int, work: Path) -> list[str]:
    device = f"{{backend: {backend}, peak_flops: 100 GFLOP/s, bandwidth: 20 GB/s, memory: 64 GiB}}"
    (work / "target.yaml").write_text(f"devices:\n  cpu: {device}\nworkload: {{max_context: {tokens}}}\n")
    options = ["--target", work / "target.yaml", "--weights", "fp32", "--cache", cache]
    run(sys.executable, "-m", "qplan", "compile", work / "model", *options, "-o", work / "bundle")
    manifest = json.loads((work / "bundle/manifest.json").read_text())
    whole = tokens * sum(spec["token_bytes"] for stage in manifest["stages"] for spec in stage["caches"])
    planned = manifest["memory"]["cpu"]
    found = json.loads(run(sys.executable, "-c", MEASURE, work / "bundle", tokens))
    sizes = whole, planned["cache"], found["freed"], found["grown"], sum(planned.values()), found["peak"]
    return [backend, cache, *(f"{size / MIB:.1f}" for size in sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["tvm:fp16"], metavar="BACKEND:CACHE")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--blocks", type=int, default=26)
    arguments = parser.parse_args()
    heads = ["back end", "cache", "every token held, MiB", "cache planned", "measured as freed"]
    heads += ["measured as grown", "process planned", "process peak, measured"]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"), arguments.blocks, arguments.tokens)
        for case in arguments.cases:
            backend, _, cache = case.partition(":")
            row = measure(backend, cache or "fp16", arguments.tokens, Path(folder))
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
