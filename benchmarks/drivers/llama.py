"""llama.cpp through its C API: one foreign call and one argmax for each step."""

import ctypes
import itertools
import os
import time
from collections.abc import Iterator, Sequence

import llama_cpp as api
import numpy as np
from timing import Decoder, decode_rate

_BATCH = 2048  # its default

Entry = tuple[int, int, int, bool]  # the token, its sequence, its position, and whether it gets logits


class Llama(Decoder):
    def __init__(
        self,
        path: str,
        threads: int,
        context: int,
        flash: bool,
        keys: str = "F16",
        values: str = "F16",
        chunk: int = 512,
        sequences: int = 1,
        unified: bool = False,
        repack: bool = True,
        servers: Sequence[str] = (),
        split: str = "LAYER",
    ) -> None:
        """With the addresses of RPC `servers`, every layer runs on those, and `split` says how."""
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        if servers:
            _register(servers)
            loading.n_gpu_layers, loading.split_mode = -1, getattr(api, f"LLAMA_SPLIT_MODE_{split}")
        loading.use_extra_bufts = repack
        model = api.llama_model_load_from_file(path.encode(), loading)
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = context * sequences, sequences, unified
        options.n_batch, options.n_ubatch = _BATCH, chunk
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        options.type_k, options.type_v = (getattr(api, f"GGML_TYPE_{kind}") for kind in (keys, values))
        self._context = model and api.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {path} with these settings")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._memory = api.llama_get_memory(self._context)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._held: list[list[int]] = []

    def open(self, prompt: list[int], limit: int) -> None:
        self._clear()
        super().open(prompt, limit)

    def tokens(self, prompt: list[int], limit: int) -> Iterator[int]:
        token = self._prefill(prompt, 0)
        for position in itertools.count(len(prompt)):
            yield token
            token = int(self._step([(token, 0, position, True)]).argmax())

    def batch(self, prompts: list[list[int]], count: int) -> float:
        """Tokens a second over all sequences. Prompts that it has just seen are rewound, not read again."""
        if prompts != self._held:
            self._clear()
            self._firsts = [self._prefill(prompt, index) for index, prompt in enumerate(prompts)]
            self._held = prompts
        for index, prompt in enumerate(prompts):
            api.llama_memory_seq_rm(self._memory, index, len(prompt), -1)
        tokens, stamps = self._firsts, []
        for step in range(count):
            entries = [(token, i, len(prompts[i]) + step, True) for i, token in enumerate(tokens)]
            tokens = self._step(entries).argmax(-1).tolist()
            stamps.append(time.perf_counter())
        return len(prompts) * decode_rate(stamps)

    def logits(self, ids: list[int], path: str) -> None:
        self._clear()
        np.save(path, self._step([(token, 0, position, True) for position, token in enumerate(ids)]))

    def _clear(self) -> None:
        api.llama_memory_clear(self._memory, False)
        self._held = []

    def _prefill(self, prompt: list[int], sequence: int) -> int:
        entries = [(token, sequence, at, at == len(prompt) - 1) for at, token in enumerate(prompt)]
        for start in range(0, len(entries), _BATCH):
            logits = self._step(entries[start : start + _BATCH])
        return int(logits.argmax())

    def _step(self, entries: list[Entry]) -> np.ndarray | None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, sequence, position, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        if rows := sum(entry[3] for entry in entries):
            return np.ctypeslib.as_array(api.llama_get_logits(self._context), (rows, self._vocabulary))
        return None


def _register(servers: Sequence[str]) -> None:
    ggml = ctypes.CDLL(f"{os.environ['LLAMA_CPP_LIB_PATH']}/libggml.so")
    ggml.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
    for address in servers:
        if not (found := ggml.ggml_backend_rpc_add_server(address.encode())):
            raise RuntimeError(f"no RPC server answers at {address}")
        ggml.ggml_backend_register(ctypes.c_void_p(found))
