"""Holds a stage's state around stateless graphs, which `backends/common/graphs.py` makes and any engine runs.

That serves static shapes, GPUs whose engine has no kernel for cached attention, and every decoder that
attends to an encoder's results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import BundleError
from ..format.manifest import StageEntry, Tensor
from ..format.state import KvCache, WindowCache, ring_row
from ..format.token_inputs import AHEAD
from .base import Arrays, Chunk, Engine, Parts, State, from_zero, reserve

_MOST_TOKENS = 512  # in a pass of a dynamic graph, whose scratch may be sized for no more
_PARTS = ("key", "value")
_AHEAD = f"in.{AHEAD}"


def open_graphs(
    stage: StageEntry, load: Callable[[StageEntry], Engine], slots: int, max_context: int
) -> Engine:
    shared = {key: setting for key, setting in stage.options.items() if key != "graphs"}
    graphs = {
        role: load(
            dataclasses.replace(
                stage,
                file=graph["file"],
                inputs=[Tensor(**tensor) for tensor in graph["inputs"]],
                outputs=[Tensor(**tensor) for tensor in graph["outputs"]],
                caches=(),
                options={**graph["options"], **shared},
            )
        )
        for role, graph in stage.options["graphs"].items()
    }
    if "item" in graphs:
        return ItemEngine(stage, graphs["item"])
    return (GrowingEngine if "body" in graphs else StaticEngine)(stage, graphs, slots, max_context)


class ItemEngine(Engine):
    """A model with no phases, on a graph for one item of its batch."""

    def __init__(self, stage: StageEntry, graph: Engine) -> None:
        super().__init__(stage, 1, 0)
        self._graph = graph

    def free(self, slot: int) -> None:
        """It holds no sequence."""

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        axes = dynamic_axes(self.stage.inputs)
        count = max((inputs[name].shape[axis] for name, axis in axes.items()), default=1)
        results = [
            self._graph.call(
                {**inputs, **{name: inputs[name].take([i], axis) for name, axis in axes.items()}}
            )
            for i in range(count)
        ]
        return joined(results, self.stage.outputs)


class _Decoder(Engine):
    """Holds the masks and the encoder's results. Each pass takes one piece of one sequence."""

    def __init__(self, stage: StageEntry, graphs: dict[str, Engine], slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        stepped = [tensor for tensor in stage.inputs if tensor.name not in stage.encoder_results]
        self._graphs, self._axes = graphs, dynamic_axes(stepped)
        self._input_names = [tensor.name for tensor in stepped]
        self._encoder_results = [tensor for tensor in stage.inputs if tensor not in stepped]
        self._remembered: dict[int, dict[str, Any]] = {}  # by slot; they never change, so forks share them
        self._body = next(graph for role, graph in graphs.items() if role != "head")
        self._biased = any(tensor.name == "distances" for tensor in self._body.stage.inputs)
        self._axes.pop("in.rows", None)
        self._dtype = {"fp32": np.float32, "fp16": np.float16}[stage.options["cache"]]
        self._specs = {
            f"{index}.{part}": spec for index, spec in enumerate(stage.kv_caches) for part in _PARTS
        }
        self._masks = {  # each with a cache that takes it
            f"mask.{cache.window or 0}.{group}": (cache, group)
            for cache, group in zip(stage.kv_caches, stage.options["groups"], strict=True)
        }
        # An NPU may turn -inf into NaN.
        self._hidden = np.float32(np.finfo(np.float16 if self._halves else np.float32).min)
        self.most_tokens = _MOST_TOKENS

    def export_state(self, slot: int) -> State:
        remembered = {name: np.array(buffer) for name, buffer in self._remembered.get(slot, {}).items()}
        return super().export_state(slot) | remembered

    def import_state(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        remembered = {}
        for tensor in self._encoder_results:
            given = state.get(tensor.name)
            if given is None or not _has_type(given, tensor):
                raise BundleError(
                    f"{self.stage.place}: the state lacks {tensor.name}={tensor.dtype}{list(tensor.shape)}"
                )
            remembered[tensor.name] = self._body.allocate(given.shape, given.dtype)
            remembered[tensor.name][:] = given
        super().import_state(slot, state, length)
        self._remembered[slot] = remembered

    def fork(self, source: int, target: int) -> None:
        super().fork(source, target)
        self._remembered[target] = self._remembered.get(source, {})

    def free(self, slot: int) -> None:
        super().free(slot)
        self._remembered.pop(slot, None)

    def _recalled(self, slot: int) -> dict[str, Any]:
        if self._encoder_results and not self._remembered.get(slot):
            raise BundleError(f"the encoder has not run for slot {slot}")
        return self._remembered.get(slot, {})

    def _pass(self, inputs: Arrays, piece: Chunk) -> Arrays:
        raise NotImplementedError

    def _head(self, hidden: np.ndarray) -> list[Arrays]:
        return [self._graphs["head"].call({"hidden": hidden})]

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        results = []
        for start, piece in pieces(chunks, self.most_tokens or _MOST_TOKENS, inputs.get(_AHEAD)):
            span = range(start, start + piece.count)
            own = {name: inputs[name].take(span, axis) for name, axis in self._axes.items()}
            outputs = self._pass(own, piece)
            hidden = outputs.pop("hidden", None)
            results.append(outputs)
            if hidden is not None and piece.keep:
                results += self._head(hidden[:, piece.count - piece.keep : piece.count])
        return joined(results, self.stage.outputs)

    def _past(self, cache: KvCache, position: int) -> np.ndarray:
        """The position in each row of the past that a pass from `position` is given; negative for none."""
        raise NotImplementedError

    def _mask(self, piece: Chunk, width: int, ahead: np.ndarray | None) -> Arrays:
        """Padding sees what the last token does."""
        new = piece.position + np.arange(width)
        asking, masks = np.minimum(new, piece.end - 1)[:, None], {}
        latest = asking if ahead is None else asking + ahead.T
        for name, (cache, group) in self._masks.items():
            columns = np.concatenate([self._past(cache, piece.position), new])
            oldest = np.maximum(asking - cache.window + 1, 0) if cache.window else 0
            seen = (columns <= latest) & (columns >= oldest)
            masks[name] = np.where(seen, np.float32(0), self._hidden).repeat(group, 0)
            if self._biased and not isinstance(cache, WindowCache):
                masks["distances"] = np.clip(asking - columns, 0, self.max_context - 1)
        return masks


class StaticEngine(_Decoder):
    """Every pass reads all of each cache, and no mask stops a NaN. So rows that are not in use are zero."""

    def __init__(self, stage: StageEntry, graphs: dict[str, Engine], slots: int, max_context: int) -> None:
        super().__init__(stage, graphs, slots, max_context)
        self._widths = sorted(int(role.partition(".")[2]) for role in graphs if role != "head")
        self.most_tokens = self._widths[-1]
        self._caches = [
            {
                name: reserve((spec.kv_heads, spec.most_rows or max_context, spec.head_size), self._dtype)
                for name, spec in self._specs.items()
            }
            for _ in range(slots)
        ]
        self._written = [0] * slots

    def _pass(self, inputs: Arrays, piece: Chunk) -> Arrays:
        width = next(width for width in self._widths if width >= piece.count)
        # Padding repeats the last token, so its ids and positions are in range, also past the context.
        padded = {
            name: array.take(range(width), self._axes[name], mode="clip") for name, array in inputs.items()
        }
        self._clear(piece.slot, piece.position, piece.end)
        cache, body = self._caches[piece.slot], self._graphs[f"body.{width}"]
        past = {f"past.{name}": buffer for name, buffer in cache.items()}
        masks = self._mask(piece, width, padded.get(_AHEAD))
        outputs = body.call({**padded, **masks}, past | self._recalled(piece.slot))
        for name, buffer in cache.items():
            new = outputs.pop(f"new.{name}")[: piece.count][-buffer.shape[1] :]  # it may go round a ring
            buffer[:, _places(self._specs[name], piece.end - len(new), piece.end)] = new.swapaxes(0, 1)
        for name, axis in dynamic_axes(self.stage.outputs).items() if width > piece.count else ():
            if name in outputs:
                outputs[name] = outputs[name].take(range(piece.count), axis)
        return outputs

    def _head(self, hidden: np.ndarray) -> list[Arrays]:
        return [self._graphs["head"].call({"hidden": row[:, None]}) for row in hidden.swapaxes(0, 1)]

    def _past(self, cache: KvCache, position: int) -> np.ndarray:
        rows = np.full(cache.most_rows or self.max_context, -1)
        start = max(0, position - len(rows))
        rows[_places(cache, start, position)] = np.arange(start, position)
        return rows

    def _clear(self, slot: int, start: int, stop: int) -> None:
        """Discards the rows from `start` on. Those up to `stop` are about to be written."""
        if start < self._written[slot]:
            for name, buffer in self._caches[slot].items():
                first = max(start, self._written[slot] - buffer.shape[1])
                buffer[:, _places(self._specs[name], first, self._written[slot])] = 0
        self._written[slot] = stop

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        def read(name: str, own: range) -> np.ndarray:
            places = _places(self._specs[name], own.start, own.stop)
            return self._caches[slot][name][:, places].astype(np.float32)

        return [[read(f"{index}.{part}", own) for part in _PARTS] for index, own in enumerate(rows)]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        self._clear(slot, 0, rows[0].stop)
        for index, (own, pair) in enumerate(zip(rows, parts, strict=True)):
            for name, part in zip((f"{index}.{side}" for side in _PARTS), pair, strict=True):
                self._caches[slot][name][:, _places(self._specs[name], own.start, own.stop)] = part


class GrowingEngine(_Decoder):
    """A pass reads the front of each buffer, and writes behind that. The buffers stay on the device.

    The first row is zero and always masked, since some kernels take no empty tensor.
    """

    def __init__(self, stage: StageEntry, graphs: dict[str, Engine], slots: int, max_context: int) -> None:
        super().__init__(stage, graphs, slots, max_context)
        self._caches: dict[int, dict[str, Any]] = {}  # by slot, from its first use

    def _cache(self, slot: int) -> dict[str, Any]:
        if slot not in self._caches:
            self._caches[slot] = {
                name: self._graphs["body"].allocate(
                    (1 + self.max_context, spec.kv_heads, spec.head_size), self._dtype
                )
                for name, spec in self._specs.items()
            }
        return self._caches[slot]

    def _past(self, cache: KvCache, position: int) -> np.ndarray:
        return np.arange(-1, position)

    def _pass(self, inputs: Arrays, piece: Chunk) -> Arrays:
        cache, edge = self._cache(piece.slot), 1 + piece.position
        return self._graphs["body"].call(
            {**inputs, **self._mask(piece, piece.count, inputs.get(_AHEAD))},
            {f"past.{name}": buffer[:edge] for name, buffer in cache.items()} | self._recalled(piece.slot),
            {f"new.{name}": buffer[edge : edge + piece.count] for name, buffer in cache.items()},
        )

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        def read(name: str, own: range) -> np.ndarray:
            held = np.asarray(self._cache(slot)[name][1 + own.start : 1 + own.stop])
            return held.swapaxes(0, 1).astype(np.float32, order="C")

        return [[read(f"{index}.{part}", own) for part in _PARTS] for index, own in enumerate(rows)]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        whole = (from_zero(part, own) for own, pair in zip(rows, parts, strict=True) for part in pair)
        for buffer, part in zip(self._cache(slot).values(), whole, strict=True):
            buffer[1 : 1 + part.shape[1]] = part.swapaxes(0, 1)

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        used = slice(1, 1 + rows[0].stop)
        for name, buffer in self._cache(source).items():
            self._cache(target)[name][used] = buffer[used]


def pieces(
    chunks: Sequence[Chunk], most: int, ahead: np.ndarray | None = None
) -> Iterator[tuple[int, Chunk]]:
    """Each of at most `most` tokens, with its place among the tokens. One may keep no row.

    None ends at a token that attends to some `ahead` of it.
    """
    start = 0
    for chunk in chunks:
        position = chunk.position
        while position < chunk.end:
            count = min(most, chunk.end - position)
            if ahead is not None:
                count = int(np.flatnonzero(ahead[0, start : start + count] == 0)[-1]) + 1
            kept = min(count, max(0, position + count - (chunk.end - chunk.keep)))
            yield start, Chunk(chunk.slot, position, count, kept)
            start, position = start + count, position + count


def _has_type(array: np.ndarray, tensor: Tensor) -> bool:
    sizes = zip(array.shape, tensor.shape, strict=False)
    fits = all(size == dim if isinstance(dim, int) else size > 0 for size, dim in sizes)
    return fits and (array.dtype, array.ndim) == (tensor.dtype, len(tensor.shape))


def dynamic_axes(tensors: Sequence[Tensor]) -> dict[str, int]:
    return {
        tensor.name: axis
        for tensor in tensors
        for axis, dim in enumerate(tensor.shape)
        if isinstance(dim, str)
    }


def joined(results: Sequence[Arrays], tensors: Sequence[Tensor]) -> Arrays:
    axes, whole = dynamic_axes(tensors), {}
    for name in (tensor.name for tensor in tensors):
        parts = [result[name] for result in results if name in result]
        if not name.startswith("check."):
            whole[name] = np.concatenate(parts, axes[name]) if parts[1:] and name in axes else parts[0]
        elif parts:  # a count of faults
            whole[name] = np.sum(parts, 0)
    return whole


def _places(cache: KvCache, start: int, stop: int) -> slice | np.ndarray:
    """The rows of a fixed past that hold these positions."""
    if isinstance(cache, WindowCache):
        return ring_row(np.arange(start, stop), cache.capacity)
    return slice(start, stop)
