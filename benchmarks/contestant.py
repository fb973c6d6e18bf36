"""One runtime in a process of its own. Each line on standard input is a request, and gets one line back.

Every runtime is timed alike: from the prompt's ids to the first token, and from there to the last.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[int], int, Callable[[int], None]], None]  # (prompt, new tokens, told of each token)


def bundle(folder: str, threads: int) -> Generate:
    model = runpy.run_path(f"{folder}/run.py")["load"]()
    model.tokenizer = None  # the peers are not asked for text either

    def generate(prompt: list[int], count: int, emit: Callable[[int], None]) -> None:
        for piece in model.stream(prompt, max_new_tokens=count, ignore_eos=True):
            emit(int(piece.lstrip(",")))

    return generate


def onnxruntime_genai(folder: str, threads: int) -> Generate:
    import onnxruntime_genai as og

    config = og.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def generate(prompt: list[int], count: int, emit: Callable[[int], None]) -> None:
        options = og.GeneratorParams(model)
        options.set_search_options(
            do_sample=False, min_length=len(prompt) + count, max_length=len(prompt) + count
        )
        generator = og.Generator(model, options)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            emit(int(generator.get_next_tokens()[0]))

    return generate


def openvino_genai(folder: str, threads: int, attention: str) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    fp32 = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    pipeline = genai.LLMPipeline(
        folder, "CPU", ATTENTION_BACKEND=attention, INFERENCE_NUM_THREADS=threads, **fp32
    )

    class Streamer(genai.StreamerBase):
        def __init__(self, emit: Callable[[int], None]) -> None:
            super().__init__()
            self.emit = emit

        def write(self, tokens: int | list[int]) -> object:
            for token in tokens if isinstance(tokens, list) else [tokens]:
                self.emit(token)
            return genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    def generate(prompt: list[int], count: int, emit: Callable[[int], None]) -> None:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
        pipeline.generate(ov.Tensor(np.array([prompt], np.int64)), config, Streamer(emit))

    return generate


def measure(generate: Generate, prompt: list[int], count: int) -> dict[str, object]:
    stamps: list[tuple[float, int]] = []
    start = time.perf_counter()
    generate(prompt, count, lambda token: stamps.append((time.perf_counter(), token)))
    times, ids = zip(*stamps, strict=True)
    return {
        "prefill": len(prompt) / (times[0] - start),
        "decode": (len(ids) - 1) / (times[-1] - times[0]),
        "ids": ids,
    }


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    kind, folder, threads, *settings = sys.argv[1:]
    generate = {f.__name__: f for f in (bundle, onnxruntime_genai, openvino_genai)}[kind](
        folder, int(threads), *settings
    )
    for line in sys.stdin:
        print(json.dumps(measure(generate, *json.loads(line))), flush=True)
