"""ONNX Runtime. Each cache is one buffer for all slots, bound as both the past and the present."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..cpus import usable_cpus
from ..errors import BundleError
from ..format.manifest import StageEntry
from .base import Arrays, Chunk, Engine, Parts
from .onnx_providers import added_plug_in, runtime_for
from .pages import WindowPages, release

_CPU = "CPUExecutionProvider"
_SETTINGS = {
    "CUDAExecutionProvider": {
        "use_tf32": "0",  # it would round the inputs of fp32 matmuls to 10 bits
        # Flash, memory-efficient and plain attention. cuDNN's builds a plan for every new length of prompt,
        # which takes longer than the prefill.
        "sdpa_kernel": str(1 | 2 | 16),
    },
    "QNNExecutionProvider": {"backend_type": "htp"},  # the NPU
}
_ON_SIZES = {
    *("Shape", "Size", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Cast", "Identity"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less", "Greater", "Where"),
}


@dataclass
class _Bound:
    """Buffers bound for passes of one form. Decoding repeats its form, and so binds nothing."""

    form: tuple[int, ...]  # the first slot, the sequences, and the tokens and kept rows of each
    binding: Any
    inputs: Arrays = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)


class OnnxEngine(Engine):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        self._session = _open(stage, file)
        dtype = {"fp32": np.float32, "fp16": np.float16}[stage.options["cache"]]
        self._caches = [
            [self.allocate((slots, cache.kv_heads, max_context, size), dtype) for _ in ("key", "value")]
            for cache, size in zip(stage.kv_caches, stage.options["stored_head_sizes"], strict=True)
        ]
        self._pages = WindowPages(stage.kv_caches, self._caches)
        self._outputs = [tensor.name for tensor in stage.outputs]
        self._bound: _Bound | None = None

    def free(self, slot: int) -> None:
        super().free(slot)
        release((buffer for pair in self._caches for buffer in pair), slot)

    def _passes(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Its attention batches only single tokens, and only in neighbouring slots."""
        passes = [[chunks[0]]]
        for previous, chunk in pairwise(chunks):
            if previous.count == chunk.count == 1 and chunk.slot == previous.slot + 1:
                passes[-1].append(chunk)
            else:
                passes.append([chunk])
        return [*passes]

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        if not self._caches:
            return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))
        self._pages.slide(chunks)
        last = [chunk.end - 1 for chunk in chunks]
        given = {**inputs, "last_positions": last, "longest": max(last) + 1}
        form = (chunks[0].slot, len(chunks), chunks[0].count, chunks[0].keep)
        if self._bound is None or self._bound.form != form:
            self._bound = self._bind(form, given)
        for name, buffer in self._bound.inputs.items():
            buffer[...] = given[name]
        self._session.run_with_iobinding(self._bound.binding)
        if not self._bound.outputs:  # it allocates them on the first run, and writes into them from then on
            results = self._bound.binding.get_outputs()
            self._bound.outputs |= {name: results[index].numpy() for index, name in enumerate(self._outputs)}
        return {name: buffer.copy() for name, buffer in self._bound.outputs.items()}

    def _bind(self, form: tuple[int, ...], given: Mapping[str, Any]) -> _Bound:
        bound = _Bound(form, self._session.io_binding())
        for name, item in given.items():
            buffer = bound.inputs[name] = np.empty(np.shape(item), getattr(item, "dtype", np.int32))
            bound.binding.bind_input(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        for name in self._outputs:
            bound.binding.bind_output(name)
        first, count, *_ = form
        for index, pair in enumerate(self._caches):
            for part, buffer in zip(("key", "value"), pair, strict=True):
                rows = buffer[first : first + count]
                where = ("cpu", 0, rows.dtype, rows.shape, rows.ctypes.data)
                bound.binding.bind_input(f"past.{index}.{part}", *where)
                bound.binding.bind_output(f"present.{index}.{part}", *where)
        return bound

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        self._pages.restart(target, rows)
        for pair, own in zip(self._caches, rows, strict=True):
            for buffer in pair:
                buffer[target, :, own.start : own.stop] = buffer[source, :, own.start : own.stop]

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        def read(buffer: Any, own: range, size: int) -> np.ndarray:
            held = np.asarray(buffer[slot : slot + 1])  # as `allocate` allows, wherever the buffer is
            return held[0, :, own.start : own.stop, :size].astype(np.float32)

        return [
            [read(buffer, own, spec.head_size) for buffer in pair]
            for spec, own, pair in zip(self.stage.kv_caches, rows, self._caches, strict=True)
        ]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        self._pages.restart(slot, rows)
        for buffers, own, pair in zip(self._caches, rows, parts, strict=True):
            for buffer, part in zip(buffers, pair, strict=True):
                written = buffer[slot, :, own.start : own.stop]
                written[..., : part.shape[2]], written[..., part.shape[2] :] = part, 0


def _open(stage: StageEntry, file: Path) -> Any:
    ort = runtime_for(stage)
    provider, _, index = stage.runs_on.partition(":")
    settings = {"device_id": index} if index else {}
    if provider in ("CUDAExecutionProvider", "TensorrtExecutionProvider"):
        with contextlib.redirect_stdout(sys.stderr):  # it prints what is missing, where the answer belongs
            ort.preload_dlls()  # those that pip installed are on no search path
    settings |= _SETTINGS.get(provider, {})
    options = ort.SessionOptions()
    options.intra_op_num_threads = stage.threads or usable_cpus()
    options.log_severity_level = 4  # errors are raised as well
    # The next stage's threads need the cores as soon as this one is done.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Work is handed out in shrinking pieces, so a core that is slow or late holds the others up less.
    if not stage.caches:  # a token's matmuls are so short that handing out costs more than it saves
        options.add_session_config_entry("session.dynamic_block_base", "4")
    # Without VNNI, matmuls of unsigned and signed bytes saturate; this makes the weights unsigned there.
    if stage.options.get("integer_activations"):  # it would break a blocked DequantizeLinear
        options.add_session_config_entry("session.x64quantprecision", "1")
    # Weights stay out of the arena, which starts sooner. Repacking them in parallel would too, but it keeps
    # every original until the last is done, which raises the peak.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # A weight past the default limit would be widened on every run.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(1 << 40))
    if provider == _CPU:
        # Its fused kernel is scalar, and takes twice as long as the two that it replaces.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
    else:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = None if added_plug_in(stage, options) else [(provider, settings)]
    session = ort.InferenceSession(str(file), options, providers=providers, enable_fallback=0)
    if session.get_providers()[0] != provider:
        raise BundleError(
            f"{stage.place}: onnxruntime started {session.get_providers()[0]} instead; check its drivers,"
            " and run: pip install -r requirements.txt"
        )
    if provider != _CPU and not hasattr(session, "get_provider_graph_assignment_info"):
        print(
            f"note: {stage.place}: onnxruntime {ort.__version__} cannot say which operators it leaves to the"
            " CPU, where they would be slow; 1.24 and later can",
            file=sys.stderr,
        )
    elif provider != _CPU and (left := _left_to_the_cpu(session)):
        raise BundleError(
            f"{stage.place}: the provider leaves {', '.join(sorted(left))} to the CPU;"
            " compile with those layers on a CPU device"
        )
    return session


def _left_to_the_cpu(session: Any) -> set[str]:
    """Providers leave arithmetic on sizes there by design, which `disable_cpu_ep_fallback` would refuse."""
    static = all(isinstance(dim, int) for tensor in session.get_inputs() for dim in tensor.shape)
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU)
    return {node.op_type for part in parts for node in part.get_nodes()} - (set() if static else _ON_SIZES)
