"""onnxruntime-genai."""

import json
from collections.abc import Iterator

import onnxruntime_genai as og
from timing import Decoder


class OrtGenai(Decoder):
    def __init__(self, path: str, threads: int, chunk: int | None = None) -> None:
        config = og.Config(path)
        overlay = {"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}
        config.overlay(json.dumps(overlay | ({"search": {"chunk_size": chunk}} if chunk else {})))
        self._model = og.Model(config)

    def open(self, prompt: list[int], limit: int) -> None:
        """It allocates its cache here, off the clock."""
        options, length = og.GeneratorParams(self._model), len(prompt) + limit
        options.set_search_options(do_sample=False, min_length=length, max_length=length)
        self._generator = og.Generator(self._model, options)
        super().open(prompt, limit)

    def tokens(self, prompt: list[int], limit: int) -> Iterator[int]:
        self._generator.append_tokens(prompt)
        for _ in range(limit):
            self._generator.generate_next_token()
            yield int(self._generator.get_next_tokens()[0])
