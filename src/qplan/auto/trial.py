"""Times each engine on a model's own layers and weights, through the back end and engine that bundles use."""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx_ir.tensor_adapters import from_torch_dtype

from qplan.auto.lock import Measured
from qplan.auto.sample import Piece
from qplan.bundle.stage import write_stage
from qplan.data.plan import Stage
from qplan.data.target import PREFILL_CHUNK, Backend, Device, Workload
from qplan.errors import EngineError, QplanError, raise_if_exhausted
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, shape, size_at, value
from qplan.runtime.engines import Chunk, Engine, State, open_engine
from qplan.runtime.engines.base import Arrays
from qplan.runtime.errors import BundleError
from qplan.scratch import scratch_folder

_ROUNDS = (3, 7)  # the least and the most, after one that warms up
_BUDGET_S = 3.0  # rounds beyond the least end here
_DECODE_STEPS = 8  # in a round, after one that wakes the threads
_LEAST_TURN_S = 0.01  # a shorter forward pass is repeated

Round = dict[str, float]  # seconds for the whole model, by phase, "export" and "import"


@dataclass(frozen=True)
class _Loaded:
    engine: Engine
    scale: float
    inputs: Mapping[int, Arrays]  # by the number of tokens
    state: State
    encodes: bool


def run_trial(
    program: Program,
    layers: tuple[LayerNodes, ...],
    pieces: Sequence[Piece],
    candidates: Sequence[Device],
    workload: Workload,
) -> tuple[dict[Backend, Measured], dict[str, str]]:
    """Each candidate's figures, or why it has none. They take turns, so that other load slows all alike."""
    loaded: dict[Backend, list[_Loaded]] = {}
    rounds: defaultdict[Backend, list[Round]] = defaultdict(list)
    failed: dict[str, str] = {}
    with _folder() as folder:
        for device in candidates:
            try:
                loaded[device.backend] = [
                    _load(program, layers, piece, device, workload, folder) for piece in pieces
                ]
            except (EngineError, BundleError) as error:
                raise_if_exhausted(error, device.place)
                failed[device.backend] = str(error)

        deadline = float("inf")
        for count in range(_ROUNDS[1] + 1):
            for backend, stages in list(loaded.items()):
                try:
                    timed = _encoded_turn if program.source else _decoder_turn
                    turn = timed(stages, workload) if program.decoder else _forward_turn(stages)
                    rounds[backend].append(turn)
                except BundleError as error:
                    raise_if_exhausted(error, program.place)
                    failed[backend] = str(error)
                    del loaded[backend]
            deadline = min(deadline, time.perf_counter() + _BUDGET_S)
            if count >= _ROUNDS[0] and time.perf_counter() > deadline:
                break
    return {backend: summarise(rounds[backend][1:]) for backend in loaded}, failed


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
    """To three figures, as the lock file keeps them: the first build decides on what later ones read."""

    def rounded(seconds: float) -> float:
        return float(f"{seconds:.3g}")

    def figure(name: str) -> dict[str, float]:
        seconds = [turn.get(name, 0.0) for turn in rounds]
        fastest = min(seconds)
        return {"seconds": rounded(fastest), "noise_s": rounded(statistics.median(seconds) - fastest)}

    phases = {name: figure(name) for name in rounds[0] if name not in ("export", "import")}
    handover = {f"{name}_s": figure(name)["seconds"] for name in ("export", "import")}
    return Measured.model_validate({"phases": phases, **handover})


def _load(
    program: Program,
    layers: tuple[LayerNodes, ...],
    piece: Piece,
    device: Device,
    workload: Workload,
    folder: Path,
) -> _Loaded:
    span = Stage(device.name, piece.start, piece.stop)
    stage = write_stage(program, layers, span, device, workload, folder).stage
    random, names = np.random.default_rng(0), {tensor.name for tensor in stage.inputs}
    length = min(workload.prompt_tokens + workload.new_tokens, program.max_context)
    state: State = {}
    for cache in stage.caches:
        keys, values = random.standard_normal((2, cache.kv_heads, length, cache.head_size), np.float32)
        state[cache.key] = keys, values
    counts = {1, min(workload.prompt_tokens, PREFILL_CHUNK)} if program.decoder else {1}
    inputs = {count: _inputs(program, names, count) for count in counts}
    engine = open_engine(stage, folder, 1, program.max_context)
    engine.remember(0, inputs[1])
    return _Loaded(engine, piece.scale, inputs, state, layers[piece.start].encodes)


def _inputs(program: Program, names: set[str], tokens: int) -> Arrays:
    """Floats are random. Any other input takes its default, or 0, which is in every table."""
    sizes = program.typical_sizes | ({program.symbol("tokens"): tokens} if program.decoder else {})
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


def _timed(stages: Sequence[_Loaded], call: Callable[[_Loaded], object]) -> float:
    seconds = 0.0
    for stage in stages:
        start = time.perf_counter()
        call(stage)
        seconds += (time.perf_counter() - start) * stage.scale
    return seconds


def _forward_turn(stages: Sequence[_Loaded]) -> Round:
    passes: list[float] = []
    while sum(passes) < _LEAST_TURN_S:
        passes.append(_timed(stages, lambda stage: stage.engine.step(stage.inputs[1])))
    return {"forward": statistics.median(passes)}


def _encoded_turn(stages: Sequence[_Loaded], workload: Workload) -> Round:
    """The prompt goes through the encoder alone."""
    turn = _decoder_turn([stage for stage in stages if not stage.encodes], replace(workload, prompt_tokens=1))
    encoder = _forward_turn([stage for stage in stages if stage.encodes])
    return {**turn, "prefill": turn["prefill"] + encoder["forward"]}


def _decoder_turn(stages: Sequence[_Loaded], workload: Workload) -> Round:
    """Cost is linear in the context, so the prompt's middle chunk and the middle tokens stand for all."""

    def fill(length: int) -> float:
        return _timed(stages, lambda stage: stage.engine.import_state(0, stage.state, length))

    def step(position: int, count: int) -> float:
        return _timed(
            stages, lambda stage: stage.engine.step(stage.inputs[count], [Chunk(0, position, count)])
        )

    prompt, max_context = workload.prompt_tokens, stages[0].engine.max_context
    first = max(0, min(prompt + workload.new_tokens // 2, max_context - _DECODE_STEPS - 1))
    fill(first)
    tokens = [step(position, 1) for position in range(first, min(first + _DECODE_STEPS + 1, max_context))]

    count = min(prompt, PREFILL_CHUNK)
    fill((prompt - count) // 2)
    return {
        "prefill": step((prompt - count) // 2, count) * prompt / count,
        "decode": statistics.median(tokens[-_DECODE_STEPS:]),
        "import": fill(prompt),
        "export": _timed(stages, lambda stage: stage.engine.export_state(0)),
    }
