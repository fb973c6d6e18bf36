"""Exports a model for each peer, with that peer's own tools."""

import sys
from pathlib import Path

import peers
from models import Model
from shell import HERE, THREADS, run

GGUF_TYPES = {"fp32": "F32", "fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
ORT_PRECISIONS = ("fp32", "int8", "int4")  # its builder has no fp16 for a CPU


def gguf(model: Model, kind: str) -> Path:
    """Under 8 bits, a trained model is rounded with an importance matrix."""

    def make(path: Path) -> None:
        if kind == "F32":
            converter = peers.llama_source(model.work) / "vendor/llama.cpp/convert_hf_to_gguf.py"
            options = ["--outtype", "f32", "--outfile", path]
            # For this family, the converter otherwise insists on a multi-token prediction head.
            options += ["--no-mtp"] * model.config["model_type"].startswith("qwen3_5")
            run(peers.python(model.work), converter, model.source, *options)
        else:
            matrix = (
                []
                if kind in ("F16", "Q8_0") or not model.trained
                else ["--imatrix", importance_matrix(model)]
            )
            run(
                peers.llama_tool(model.work, "llama-quantize"),
                *matrix,
                gguf(model, "F32"),
                path,
                kind,
                THREADS,
            )

    return model.made(f"{kind}.gguf", make)


def importance_matrix(model: Model) -> Path:
    """From the text that qplan calibrates on."""
    text = HERE.parent / "passes/inputs/sample_text.txt"

    def make(path: Path) -> None:
        tool = peers.llama_tool(model.work, "llama-imatrix")
        run(tool, "-m", gguf(model, "F32"), "-f", text, "-o", path, "-t", THREADS, "--no-ppl")

    return model.made("imatrix.gguf", make)


def ort_builder(model: Model, precision: str, path: Path) -> list[object]:
    builder = [peers.python(model.work), "-m", "onnxruntime_genai.models.builder"]
    return [*builder, "-i", model.source, "-o", path, "-p", precision, "-e", "cpu", "-c", f"{path}.cache"]


def ort_genai(model: Model, precision: str) -> Path:
    options = ["prune_lm_head=true"]  # or else a prefill computes every token's logits
    if precision == "int4":
        options.append("op_types_to_quantize=MatMul/Gather")
    if model.config.get("tie_word_embeddings") and precision != "int8":  # it has no int8 table look-up
        options.append("shared_embeddings=true")
    return model.made(
        f"ort-genai-{precision}",
        lambda path: run(*ort_builder(model, precision, path), "--extra_options", *options),
    )


def ov_genai(model: Model, precision: str) -> Path:
    def make(path: Path) -> None:
        python = peers.python(model.work)
        if precision == "fp32":
            exporter = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
            task = ["--task", "text-generation-with-past", "--weight-format", "fp32"]
            run(*exporter, "-m", model.source, *task, path)
        else:
            run(python, HERE / "jobs/compress_openvino.py", ov_genai(model, "fp32"), path, precision)

    return model.made(f"ov-genai-{precision}", make)


def plain(model: Model) -> Path:
    """For plain ONNX Runtime and plain OpenVINO, with an input and its result."""
    return model.made(
        "plain", lambda path: run(sys.executable, HERE / "jobs/export_plain.py", model.source, path)
    )
