"""Times each engine on a sample of a model's layers, through the back end and engine that bundles use."""

import contextlib
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx_ir.tensor_adapters import from_torch_dtype

from qplan.build.autotune.lock import Measured
from qplan.build.autotune.placeholders import with_weights_for
from qplan.build.autotune.sample import Piece
from qplan.build.emit.stage import write_stage
from qplan.data.plan import PlannedStage
from qplan.data.target import PREFILL_CHUNK, Backend, Device, Workload
from qplan.errors import QplanError, raise_if_exhausted
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, shape, size_at, value
from qplan.passes.vision.parts import part_at
from qplan.runtime.engines import Chunk, Engine, State, open_engine
from qplan.runtime.engines.base import Arrays, optional_inputs
from qplan.runtime.errors import BundleError
from qplan.runtime.format import manifest
from qplan.runtime.format.state import SNAPSHOT_POSITIONS, CrossState
from qplan.system.scratch import scratch_folder
from qplan.target import contention, system

_ROUNDS = (3, 7)  # the least and the most, after one that warms up
_ROUNDS_S = 1.0  # for each engine; rounds beyond the least end here
_TOGETHER_BYTES = 512 * 2**20  # of all engines' files, which they may hold twice over
_DECODE_STEPS = 8  # in a round, after one that wakes the threads
_LEAST_ROUND_S = 0.01  # a shorter forward pass is repeated

Round = dict[str, float]  # seconds for the whole model, by phase, "export" and "import"


class BusyError(Exception):
    """Other processes had the cores, so a trial would say nothing of the engines."""


@dataclass(frozen=True)
class _Sample:
    """One piece, emitted for one engine."""

    stage: manifest.StageEntry
    piece: Piece
    inputs: Mapping[int, Arrays]  # by the number of tokens
    encodes: bool


@dataclass(frozen=True)
class _Loaded(_Sample):
    engine: Engine
    state: State


def run_trial(
    program: Program,
    layers: tuple[LayerNodes, ...],
    pieces: Sequence[Piece],
    candidates: Sequence[Device],
    workload: Workload,
) -> tuple[dict[Backend, Measured], dict[str, str]]:
    """Each candidate's figures in the weight format that it prefers, or why it has none.

    Raises `BusyError` if other processes disturb it.
    """
    threads = max((device.threads or system.usable_cpus() for device in candidates), default=1)
    if not contention.falls_quiet(threads):
        raise BusyError
    samples: dict[Backend, list[_Sample]] = {}
    rounds: dict[Backend, list[Round]] = {}
    failed: dict[str, str] = {}
    with _folder() as folder:
        for device in candidates:
            with _noting(failed, device.backend, device.place):
                stored = with_weights_for(device, program, layers, pieces, workload)
                samples[device.backend] = [
                    _emit(*part_at(stored, layers, workload, p.start), p, device, folder) for p in pieces
                ]
        # Their rounds are interleaved, so that a slow spell falls on all alike, if memory allows.
        small = sum(path.stat().st_size for path in folder.rglob("*")) <= _TOGETHER_BYTES
        for group in [samples] if small else [{name: own} for name, own in samples.items()]:
            rounds |= _time(program, group, workload, folder, threads, failed)
            gc.collect()  # an engine may be part of a cycle
    return {backend: summarise(own) for backend, own in rounds.items()}, failed


def _time(
    program: Program,
    samples: Mapping[Backend, Sequence[_Sample]],
    workload: Workload,
    folder: Path,
    threads: int,
    failed: dict[str, str],
) -> dict[Backend, list[Round]]:
    """The rounds of each engine that runs. The others are added to `failed`."""
    loaded: dict[Backend, list[_Loaded]] = {}
    for backend, own in samples.items():
        with _noting(failed, backend, program.place):
            loaded[backend] = [_load(each, program.max_context, workload, folder) for each in own]
    if not contention.falls_quiet(threads):
        raise BusyError
    rounds: dict[Backend, list[Round]] = {backend: [] for backend in loaded}
    timed = _seq2seq_round if program.encoder_input else _vision_round if program.tower else _decoder_round
    watch, deadline = contention.ContentionWatch(threads), float("inf")
    for count in range(_ROUNDS[1] + 1):
        for backend, stages in ((name, own) for name, own in loaded.items() if name not in failed):
            with _noting(failed, backend, program.place):
                rounds[backend].append(
                    timed(stages, workload) if program.autoregressive else _forward_round(stages)
                )
        deadline = min(deadline, time.perf_counter() + _ROUNDS_S * len(loaded))
        if count >= _ROUNDS[0] and time.perf_counter() > deadline:
            break
    if watch.was_busy():
        raise BusyError
    return {backend: own[1:] for backend, own in rounds.items() if backend not in failed}


@contextlib.contextmanager
def _noting(failed: dict[str, str], backend: Backend, place: str) -> Iterator[None]:
    try:
        yield
    except (QplanError, BundleError) as error:
        raise_if_exhausted(error, place)
        failed[backend] = str(error)


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    try:
        with scratch_folder(Path(tempfile.gettempdir()), "qplan-trial-") as folder:
            yield folder
    except OSError as error:
        raise QplanError(
            f"the temporary folder: the trial's stages cannot be written: {error.strerror or error};"
            " free some space, or set TMPDIR to another folder"
        ) from error


def summarise(rounds: Sequence[Round]) -> Measured:
    """The fastest round and its noise, rounded as the lock file keeps them, so that builds decide alike."""

    def rounded(seconds: float) -> float:
        return float(f"{seconds:.3g}")

    def figure(name: str) -> dict[str, float]:
        seconds = [each.get(name, 0.0) for each in rounds]
        fastest = min(seconds)
        return {"seconds": rounded(fastest), "noise_s": rounded(statistics.median(seconds) - fastest)}

    phases = {name: figure(name) for name in rounds[0] if name not in ("export", "import")}
    handover = {f"{name}_s": figure(name)["seconds"] for name in ("export", "import")}
    return Measured.model_validate({"phases": phases, **handover})


def _emit(
    program: Program,
    layers: tuple[LayerNodes, ...],
    workload: Workload,
    piece: Piece,
    device: Device,
    folder: Path,
) -> _Sample:
    span = PlannedStage(device.name, piece.start, piece.stop)
    stage = write_stage(program, layers, span, device, workload, folder).stage
    counts = {1, min(workload.prompt_tokens, PREFILL_CHUNK)} if program.autoregressive else {1}
    names = {tensor.name for tensor in stage.inputs if tensor not in optional_inputs(stage)}
    inputs = {count: _inputs(program, names, count) for count in counts}
    return _Sample(stage, piece, inputs, layers[piece.start].encodes)


def _load(sample: _Sample, max_context: int, workload: Workload, folder: Path) -> _Loaded:
    random, length = np.random.default_rng(0), min(workload.prompt_tokens + workload.new_tokens, max_context)
    layouts = (spec.layout(length) for spec in sample.stage.caches if not isinstance(spec, CrossState))
    state = {
        name: random.standard_normal(shape, np.float32) for each in layouts for name, shape in each.items()
    }
    state |= {name: sample.inputs[1][name] for name in sample.stage.encoder_results}
    engine = open_engine(sample.stage, folder, 1, max_context)
    return _Loaded(**vars(sample), engine=engine, state=state)


def _inputs(program: Program, names: set[str], tokens: int) -> Arrays:
    """A piece's inputs: random floats, and for any other its default, or 0, which is in every table."""
    sizes = program.typical_sizes | ({program.symbol("tokens"): tokens} if program.autoregressive else {})
    fills = {f"in.{spec.name}": spec.fill for spec in program.inputs}
    random, arrays = np.random.default_rng(0), {}
    for node in program.graph.nodes:
        name = f"in.{node.target}" if node.op == "placeholder" else f"cut.{node.name}"
        if name in names:
            dims = [size_at(dim, sizes) for dim in shape(node)]
            dtype = from_torch_dtype(value(node).dtype).numpy()
            made = random.standard_normal(dims) if dtype.kind == "f" else np.full(dims, fills.get(name) or 0)
            arrays[name] = np.asarray(made, dtype)
    return arrays


def _timed(stages: Sequence[_Loaded], call: Callable[[_Loaded], object], phase: str = "") -> float:
    seconds = 0.0
    for stage in stages:
        start = time.perf_counter()
        call(stage)
        seconds += (time.perf_counter() - start) * stage.piece.scale_in(phase)
    return seconds


def _forward_round(stages: Sequence[_Loaded], phase: str = "forward") -> Round:
    passes: list[float] = []
    while sum(passes) < _LEAST_ROUND_S:
        passes.append(_timed(stages, lambda stage: stage.engine.step(stage.inputs[1]), phase))
    return {"forward": statistics.median(passes)}


def _seq2seq_round(stages: Sequence[_Loaded], workload: Workload) -> Round:
    """Times an encoder-decoder, whose prompt goes through the encoder alone."""
    decoder = _decoder_round(
        [stage for stage in stages if not stage.encodes], replace(workload, prompt_tokens=1)
    )
    encoder = _forward_round([stage for stage in stages if stage.encodes], "prefill")
    return {**decoder, "prefill": decoder["prefill"] + encoder["forward"]}


def _vision_round(stages: Sequence[_Loaded], workload: Workload) -> Round:
    """Times a vision-language model. Its tower's pieces stand for every tile of the planned image."""
    decoder = _decoder_round([stage for stage in stages if not stage.encodes], workload)
    tower = _forward_round([stage for stage in stages if stage.encodes], "prefill")
    return {**decoder, "prefill": decoder["prefill"] + tower["forward"]}


def _decoder_round(stages: Sequence[_Loaded], workload: Workload) -> Round:
    """Times the prompt's middle chunk and the middle tokens, which stand for all, as cost is linear."""

    def fill(length: int) -> float:
        held = {SNAPSHOT_POSITIONS: np.array([length, 0, 0])}
        return _timed(stages, lambda stage: stage.engine.import_state(0, stage.state | held, length))

    def step(position: int, count: int, phase: str) -> float:
        return _timed(
            stages, lambda stage: stage.engine.step(stage.inputs[count], [Chunk(0, position, count)]), phase
        )

    prompt, max_context = workload.prompt_tokens, stages[0].engine.max_context
    first = max(0, min(prompt + workload.new_tokens // 2, max_context - _DECODE_STEPS - 1))
    fill(first)
    tokens = [
        step(position, 1, "decode") for position in range(first, min(first + _DECODE_STEPS + 1, max_context))
    ]

    count = min(prompt, PREFILL_CHUNK)
    fill((prompt - count) // 2)
    return {
        "prefill": step((prompt - count) // 2, count, "prefill") * prompt / count,
        "decode": statistics.median(tokens[-_DECODE_STEPS:]),
        "import": fill(prompt),
        "export": _timed(stages, lambda stage: stage.engine.export_state(0)),
    }
