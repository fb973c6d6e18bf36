"""Races a mixture of experts and a recurrent hybrid against llama.cpp at int4, as Markdown tables.

The models have random weights of real shapes, since speed does not depend on training. The mixture also races
a dense model of its active size. Each is compiled with default options, unless the work folder has it.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import variants
from best import MEASURES, rates_of, results_table
from bundles import QPLAN, Bundle
from models import Model
from race import EngineVariant
from report import fastest
from shell import HERE, BenchmarkError, run

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("Q4_0", "Q4_K_M")
_CONTEXT = 1024
# OLMoE-1B-7B's proportions at half its width. A token reads more than an L3 cache holds, so it gains little
# when greedy decoding repeats it, and with it its experts.
_TRUNK = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_hidden_layers": 10,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 8 * 512,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
SHAPES = {
    "mixture": {
        **_TRUNK,
        "model_type": "qwen3_moe",
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "dense": {**_TRUNK, "model_type": "qwen3"},
    "hybrid": {  # Qwen3.5-0.8B's decoder
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "full_attention_interval": 4,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}


def random_model(shape: str, work: Path) -> Model:
    def make(path: Path) -> None:
        path.mkdir()
        (path / "config.json").write_text(json.dumps(SHAPES[shape]))
        run(sys.executable, HERE / "jobs/random_model.py", path, TOKENIZER)

    return Model(str(Model("checkpoints", work).made(shape, make)), work, trained=False)


def ours(model: Model) -> EngineVariant:
    command = [*QPLAN, "compile", model.source, "--weights", "int4", "--lock", model.folder / "qplan.lock"]
    path = model.made("qplan-int4", lambda draft: run(*command, "-o", draft))
    return Bundle(f"qplan {model.label}", path).contestant()


def theirs(model: Model, kinds: Sequence[str], measure: str) -> list[EngineVariant]:
    """llama.cpp with each file, at the settings that are fastest for it."""
    found = []
    for kind in kinds:
        tried = {each.name: each for each in variants.llama(model, kind, _CONTEXT) if "Q8_0" not in each.name}

        def trial(path: Path, tried: dict[str, EngineVariant] = tried) -> None:
            path.write_text(json.dumps(rates_of(model, [*tried.values()], measure, 1)))

        rates = json.loads(model.made(f"trial-{kind}-{measure}.json", trial).read_text())
        found.append(tried[fastest(rates, rates)])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=("mixture", "hybrid"))
    parser.add_argument("--work", type=Path, required=True, help="keeps the peer, the models and their files")
    parser.add_argument("--measures", nargs="*", choices=("short", "prefill"), default=("short", "prefill"))
    parser.add_argument("--files", nargs="+", default=FILES, metavar="TYPE", help="of GGUF, such as Q4_K_M")
    parser.add_argument("--rounds", type=int, default=8)
    given = parser.parse_args()
    work = given.work.resolve()
    for shape in given.shapes:
        model = random_model(shape, work)
        own = [ours(model), *([ours(random_model("dense", work))] if shape == "mixture" else [])]
        for measure in given.measures:
            field = [*own, *theirs(model, given.files, measure)]
            rates = rates_of(model, field, measure, given.rounds)
            print(results_table(f"{shape}, int4: {MEASURES[measure][0]}", field, rates), flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
