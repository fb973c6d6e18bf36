"""A qplan bundle, through the interface that its users call."""

import runpy
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from timing import Decoder


class Bundle(Decoder):
    def __init__(self, path: str, threads: int, slots: int) -> None:
        """It takes every usable CPU by itself."""
        self._model = runpy.run_path(f"{path}/run.py")["load"](slots)
        self._tokenizer, self._model.tokenizer = self._model.tokenizer, None  # no peer is asked for text
        self._model.generate([0], max_new_tokens=2)  # loads the engines

    def tokens(self, prompt: list[int], limit: int) -> Iterator[int]:
        for piece in self._model.stream(prompt, max_new_tokens=limit, ignore_eos=True, speculation=False):
            yield int(piece.lstrip(","))

    def batch(self, prompts: list[list[int]], count: int) -> float:
        """Tokens a second over all sequences, after their first ones."""
        results = self._model.generate_batch(prompts, max_new_tokens=count, ignore_eos=True)
        return len(prompts) / max(result.per_token_s for result in results)

    def answer(self, question: str, count: int, speculation: bool) -> dict[str, Any]:
        prompt = self._tokenizer.encode_chat([{"role": "user", "content": question}])
        self._model.generate([0], max_new_tokens=1)  # so that nothing of the last prompt is reused
        start = time.perf_counter()
        result = self._model.generate(prompt, max_new_tokens=count, speculation=speculation)
        return {
            "seconds": time.perf_counter() - start,
            "first_token_s": result.first_token_s,
            "ids": result.ids,
        }

    def logits(self, ids: list[int], path: str) -> None:
        np.save(path, self._model.infer(input_ids=np.array([ids]))["logits"][0])
