"""A host's loaded stages, and what a frame may ask of them."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from ..engines import Chunk, Engine, open_engine
from ..engines.base import DERIVED, Arrays, optional_inputs
from ..engines.commands import STEP, Command
from ..engines.group import GroupEngine, LocalGroup, groups_on
from ..errors import LostError, StageError, not_finite
from ..executor import encoding, hidden_states
from ..executor.base import check_ids
from ..format.manifest import Manifest, StageEntry, Tensor
from ..format.phases import DECODE, ENCODE, PREFILL
from ..generation.settings import GenerationSettings
from ..integrity.files import Files
from ..integrity.hardware import fingerprint
from ..integrity.watch import WeightsWatch
from ..tasks import open_task
from ..tasks.causal_lm import CausalLMRunner
from . import sampling
from .frames import DONE, Call, Done, Frame, FrameError, Pass, Spec, specs_of
from .parts import files_for

_CHUNKS = "pass.chunks"
_POLL_S, _REMEMBERED = 0.01, 32


class HostStages:
    def __init__(self, folder: Path, manifest: Manifest, host: str) -> None:
        assert manifest.deployment
        self._manifest, self._places = manifest, manifest.deployment.devices
        self.files = Files(folder, files_for(folder, manifest, host))
        self.watch, self.hardware = WeightsWatch(self.files), ""
        self._all = {stage.name: stage for stage in manifest.stages}
        self.own = {name: stage for name, stage in self._all.items() if self.host_of(name) == host}
        plans = manifest.deployment.plans
        self._encoders = {name for plan in plans for name in plan.phases.get(ENCODE, ())}
        named = (x for plan in plans for phase in (PREFILL, DECODE) for x in plan.phases.get(phase, ()))
        self._decoders = {member for name in named for member in self._all[name].members or [name]}
        self._sent = {name: self._sent_to(stage) for name, stage in self.own.items()}
        self._limits = _limits(manifest)
        # Token after token asks the same, and on cold caches every step of Python takes microseconds.
        self._check_shapes = functools.lru_cache(_REMEMBERED)(self._check_shapes_afresh)
        self._read_on = functools.lru_cache(_REMEMBERED)(
            lambda route: read_by(map(self._all.__getitem__, route))
        )
        self._engines: dict[str, Engine] = {}  # those that a frame may name, which no follower is
        self.groups: list[LocalGroup] = []
        # A pass of an earlier generation may still be running, in another thread.
        self._locks = {name: threading.Lock() for name in self.own}
        self.slots, self._is_stopping = 0, False

    def load(self, slots: int) -> None:
        """Standby stages too, so that a change of plan loads nothing."""
        if slots <= self.slots:
            return
        with self.files.reading():  # if they are another bundle's by now, the loaded stages stay
            self._engines, self.groups, self.slots = {}, [], 0
            self.watch.start()
            engines = {
                name: open_engine(stage, self.files.folder, slots, self._manifest.max_context)
                for name, stage in self.own.items()
                if not stage.members
            }
            groups = groups_on(self._manifest, self.own, self.files.folder, slots, self._following)
        engines |= {group.members[0].name: GroupEngine(group) for group in groups if 0 in group.engines}
        self._engines, self.groups, self.slots = engines, groups, slots
        self.hardware = fingerprint(list(self.own.values()))

    def free(self) -> None:
        """Every slot, since a runner counts only the cache memory that it has used itself."""
        members = (engine for group in self.groups for engine in group.engines.values())
        for engine in (*(each for each in self._engines.values() if not each.stage.members), *members):
            with self._locks[engine.stage.name]:
                for slot in range(self.slots):
                    engine.free(slot)

    def busy(self) -> list[str]:
        """The devices that are in the middle of a job, and do not merely wait for their group."""
        waiting = {name for group in self.groups for name in group.waiting()}
        held = (name for name, lock in self._locks.items() if lock.locked() and name not in waiting)
        return list(dict.fromkeys(self.own[name].device for name in held))

    def finish(self) -> None:
        """Waits for the jobs in hand, and refuses any later one."""
        self._is_stopping = True
        while self.busy():
            time.sleep(_POLL_S)

    def run(self, frame: Frame, is_current: Callable[[Frame], bool]) -> Frame:
        """A pass's next stage, or a call. The plan may change while it waits for its stage."""
        message = frame.message
        assert isinstance(message, Pass | Call)
        with self._locks[(stage := self.stage_for(message)).name], self.watch:
            self._check_running(stage)
            if not is_current(frame):
                raise StageError(f"{stage.place} dropped a job of an earlier plan", [])
            if isinstance(message, Pass):
                return frame.reply(*self.step(message, frame.arrays))
            return frame.reply(DONE, self.call(message, frame.arrays))

    def onward(self, frame: Frame) -> tuple[str | None, Frame]:
        """The host that gets a stage's reply, or None for the runner, and what it gets."""
        if not isinstance(frame.message, Pass):
            return None, frame
        host = self.host_of(frame.message.route[0])
        return host, frame if host else frame.reply(DONE, frame.arrays)  # it goes on in the runner

    def host_of(self, stage: str) -> str | None:
        return self._places[self._all[stage].device].host

    def stage_for(self, message: Pass | Call) -> StageEntry:
        names = [message.stage] if isinstance(message, Call) else message.route
        if not names or names[0] not in self._engines or len(self._all.keys() & names) < len(names):
            raise FrameError(f"this host does not begin the route {names!a:.200}")
        return self.own[names[0]]

    def step(self, message: Pass, live: Arrays) -> tuple[Pass | Done, Arrays]:
        """Runs the route's first stage. Returns what is left of the pass, and the tensors that it needs."""
        if message.encodes is not None:
            return self._encode(message, message.encodes, live)
        name, rest, chunks = message.route[0], message.onward, _chunks_in(live)
        self._check_pass(name, live, chunks)
        outputs = self._engines[name].step(live, chunks)
        live = live | outputs
        if chunks and not rest.spoilt and not _finite(outputs.values()):
            rest = replace(rest, spoilt=self.own[name].place)
        if rest.route:
            return rest, still_live(live, self._read_on(rest.route))
        if chunks and rest.spoilt and not _finite([live["out.logits"]]):
            raise not_finite(rest.spoilt)
        if message.draws is None or not chunks:
            return DONE, _results(live)
        chosen = sampling.choose(live, chunks, message.draws, lambda: self._settings)
        if hidden_states.OUTPUT in live:
            chosen[hidden_states.OUTPUT] = live[hidden_states.OUTPUT]
        return DONE, chosen

    def call(self, message: Call, arrays: Arrays) -> Arrays:
        engine = self._engines[message.stage]
        if not 0 <= message.slot < self.slots or message.number < 0:
            raise FrameError(f"there is no slot {message.slot}, or no length {message.number}")
        if message.name == "fork":
            engine.fork(message.slot, message.number)
        elif message.name == "free":
            engine.free(message.slot)
        elif message.name == "import":
            engine.import_state(message.slot, arrays, message.number)
        else:
            return engine.export_state(message.slot)
        return {}

    @functools.cached_property
    def _settings(self) -> GenerationSettings:
        return cast(CausalLMRunner, open_task(self._manifest, self.files)).settings

    @contextlib.contextmanager
    def _following(self, stage: StageEntry, command: Command) -> Iterator[None]:
        """A leader is trusted no more than a runner."""
        if command.call == STEP:
            self._check_pass(stage.name, command.inputs, command.chunks)
        elif not all(0 <= slot < self.slots for slot in command.slots):
            raise FrameError(f"it has no slots {command.slots!a:.80}")
        with self._locks[stage.name], self.watch:
            self._check_running(stage)
            yield

    def _check_running(self, stage: StageEntry) -> None:
        if self._is_stopping:
            raise LostError("its worker is stopping", [stage.device])

    def _check_pass(self, name: str, live: Mapping[str, np.ndarray], chunks: Sequence[Chunk]) -> None:
        tokens = rows = 0
        for chunk in chunks:
            tokens, rows = tokens + chunk.count, rows + chunk.keep
        self._check_ids(live, self._check_shapes(name, specs_of(live), (tokens, rows) if chunks else None))

    def _check_shapes_afresh(
        self, name: str, given: tuple[Spec, ...], counts: tuple[int, int] | None
    ) -> list[tuple[str, int]]:
        """`counts` are a decoder's tokens and rows. Returns as `_check_inputs`."""
        if name in self._encoders or bool(counts) != (name in self._decoders):
            raise FrameError("a decoder's pass needs chunks, an encoder's a slot, and no other has either")
        names, sizes = [each for each, *_ in given], dict(zip(("tokens", "rows"), counts or (), strict=False))
        optional = [spec for spec in optional_inputs(self.own[name]) if counts and spec.name in names]
        return self._check_inputs(self.own[name], [*self._sent[name], *optional], given, sizes)

    def _sent_to(self, stage: StageEntry) -> list[Tensor]:
        """The inputs of every pass. A decoder's stage derives some, and has kept the encoder's."""
        optional = (spec.name for spec in optional_inputs(stage))
        others = {*DERIVED, *optional, *stage.encoder_results} if stage.name in self._decoders else ()
        return [spec for spec in stage.inputs if spec.name not in others]

    def _encode(self, message: Pass, slot: int, live: Arrays) -> tuple[Pass | Done, Arrays]:
        stage, rest = self.own[message.route[0]], message.route[1:]
        if not self._encoders or not 0 <= slot < self.slots:
            raise FrameError(f"there is no encoder, or no slot {slot}")
        is_encoder = stage.name in self._encoders
        wanted = [t for t in stage.inputs if is_encoder or t.name in stage.encoder_results]
        self._check_ids(live, self._check_inputs(stage, wanted, specs_of(live), {}))
        encoding.visit(self._engines[stage.name], slot, live, is_encoder)
        if rest:
            return Pass(rest, encodes=slot), still_live(live, self._read_on(rest))
        return DONE, _results(live)

    def _check_inputs(
        self, stage: StageEntry, wanted: Sequence[Tensor], given: Sequence[Spec], sizes: dict[str, int]
    ) -> list[tuple[str, int]]:
        """The engines trust sizes. Returns the inputs that index a table, each with that table's rows."""
        found = {name: (dtype, shape) for name, dtype, shape in given}
        for spec in wanted:
            own = found.get(spec.name)
            if own is None or own[0] != spec.dtype or not self._fits(own[1], spec.shape, sizes):
                raise FrameError(f"{stage.place} needs {spec.name}={spec.dtype}{list(spec.shape)}")
        return [(spec.name, limit) for spec in wanted if (limit := self._limits.get(spec.name))]

    @staticmethod
    def _check_ids(live: Mapping[str, np.ndarray], limits: Sequence[tuple[str, int]]) -> None:
        """The engines trust indices, and would read outside their buffers."""
        for name, limit in limits:
            if (array := live[name]).size == 1:
                check_ids([array.item()], limit)
            elif array.size:
                check_ids([array.item(array.argmin()), array.item(array.argmax())], limit)

    def _fits(self, found: Sequence[int], shape: Sequence[int | str], sizes: dict[str, int]) -> bool:
        axes = self._manifest.axes
        return len(found) == len(shape) and all(
            size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size))
            and (dim not in axes or axes[str(dim)].low <= size <= axes[str(dim)].high)
            for dim, size in zip(shape, found, strict=True)
        )


def read_by(stages: Iterable[StageEntry]) -> frozenset[str]:
    return frozenset(tensor.name for stage in stages for tensor in stage.inputs)


def still_live(live: Arrays, read: frozenset[str]) -> Arrays:
    """What goes on to the stages that `read` these."""
    return {name: array for name, array in live.items() if name in read or name.startswith(("out.", "pass."))}


def _results(live: Arrays) -> Arrays:
    return {name: array for name, array in live.items() if name.startswith("out.")}


def chunk_table(chunks: Sequence[Chunk]) -> Arrays:
    rows = [(chunk.slot, chunk.position, chunk.count, chunk.keep) for chunk in chunks]
    return {_CHUNKS: np.array(rows, np.int64)} if rows else {}


def _limits(manifest: Manifest) -> dict[str, int | None]:
    """By the stages' names for the model's inputs, the rows of the table that each indexes."""
    limits = {f"in.{spec.name}": spec.limit for spec in manifest.inputs}
    if ENCODE in manifest.phases:
        limits[encoding.ENCODER_INPUT] = manifest.inputs[0].limit
    return limits | ({"in.ids": manifest.decoder.vocabulary} if manifest.decoder else {})


def _chunks_in(live: Arrays) -> list[Chunk]:
    if (table := live.get(_CHUNKS)) is None:
        return []
    if table.dtype != np.int64 or table.shape[1:] != (4,):
        raise FrameError(f"{_CHUNKS} must be int64[chunks, 4]")
    return [Chunk(*row) for row in table.tolist()]


def _finite(arrays: Iterable[np.ndarray]) -> bool:
    """-inf is left to masks. `argmax` stops at a NaN, and runs far less code than `max`."""
    for array in arrays:
        if array.dtype.kind == "f" and array.size and not array.item(array.argmax()) < math.inf:
            return False
    return True
