"""OpenVINO GenAI, timed by its own clock for each token, since a streamer would cost it a thread."""

import time

import numpy as np
import openvino as ov
import openvino_genai as genai
from timing import Decoder, Tokens


class OvGenai(Decoder):
    """It cannot pause. The paged pipeline finds the history in its prefix cache; the stateful one chats."""

    def __init__(self, path: str, threads: int, paged: bool, properties: dict[str, object]) -> None:
        self._paged = paged
        self._pipeline = genai.LLMPipeline(
            path,
            "CPU",
            ATTENTION_BACKEND="PA" if paged else "SDPA",
            INFERENCE_NUM_THREADS=threads,
            **properties,
        )

    def open(self, prompt: list[int], limit: int) -> None:
        self._next = prompt
        if not self._paged:
            self._pipeline.finish_chat()
            self._pipeline.start_chat()

    def take(self, count: int) -> Tokens:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
        result = self._pipeline.generate(ov.Tensor(np.array([self._next], np.int64)), config)
        ended = time.perf_counter()
        ids = result.tokens[0]
        if len(ids) < count:
            raise RuntimeError(f"it stopped after {len(ids)} of {count} tokens")
        self._next = self._next + ids if self._paged else ids[-1:]
        times_ms = result.perf_metrics.raw_metrics.m_new_token_times
        return [(ended - (times_ms[-1] - at) / 1e3, token) for at, token in zip(times_ms, ids, strict=True)]
