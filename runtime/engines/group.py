"""Runs a tensor-parallel group as one engine.

The leader passes each call on to the other members, which follow it in threads of their own, wherever they
are. So all of them see the same calls in the same order, and a plan treats the group as one stage.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ..cpus import usable_cpus
from ..errors import BundleError, LostError, StageError, WrongResultError
from ..format.manifest import Manifest, StageEntry
from . import open_engine
from .base import Arrays, Chunk, Engine, State, gist
from .commands import FORK, FREE, STEP, Command, Commands
from .conv_state import ConvStateEngine
from .exchange import DirectLink, Exchange

if TYPE_CHECKING:
    from .tvm_library import TvmEngine

T = TypeVar("T")
Links = Mapping[tuple[str, str], DirectLink]  # by the stage at this end, and the one at the other
# Encloses a follower's work on a command, and may refuse it.
Guard = Callable[[StageEntry, Command], contextlib.AbstractContextManager[Any]]
# Longer than members usually differ by, and than the runner takes between two tokens.
SPIN_S = 0.001
_OF_THE_INPUT = (BundleError, WrongResultError)  # errors that leave the members in step


def _unguarded(*_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def open_stage(manifest: Manifest, stage: StageEntry, folder: Path, slots: int) -> Engine:
    """The engine of a stage that runs wholly in this process, with the rest of its group if it leads one."""
    if not stage.members:
        return open_engine(stage, folder, slots, manifest.max_context)
    return GroupEngine(LocalGroup(manifest, stage, stage.members, folder, slots))


def groups_on(
    manifest: Manifest, here: Collection[str], folder: Path, slots: int, guard: Guard = _unguarded
) -> list[LocalGroup]:
    """Opens the members that are among the stages named in `here`."""
    leaders = (each for each in manifest.stages if not each.rank and not {*each.members}.isdisjoint(here))
    return [LocalGroup(manifest, leader, here, folder, slots, guard) for leader in leaders]


class LocalGroup:
    """Those members of one group that are in this process. With all of them, it links them by itself."""

    def __init__(
        self,
        manifest: Manifest,
        leader: StageEntry,
        here: Collection[str],
        folder: Path,
        slots: int,
        guard: Guard = _unguarded,
    ) -> None:
        self.members, self._guard, self._commands = manifest.members_of(leader), guard, Commands(leader)
        own = [stage for stage in self.members if stage.name in here]
        self.is_whole, cpus = len(own) == len(self.members), usable_cpus()
        own = [replace(stage, threads=stage.threads or max(1, cpus // len(own))) for stage in own]
        self.engines = {stage.rank: open_engine(stage, folder, slots, manifest.max_context) for stage in own}
        for rank, engine in self.engines.items():
            if rank:  # the leader's turn on the cores is the group's
                _core(engine).cpu_folder = None
        self._spin_s = SPIN_S if len(own) == 1 or sum(stage.threads or 0 for stage in own) <= cpus else 0
        self._linked = _Linked({}, None, StageError(f"{leader.place} is not linked yet", []))

    def link(self, links: Links, on_fault: Callable[[StageError], object] | None) -> None:
        """Starts afresh, with these links to the members elsewhere.

        `on_fault` hears of the first failure. The links then stay open until `unlink`, since a member that
        closed its own would be taken for the one that failed. With no one to tell, a failure closes them.
        """
        self.unlink()
        ends = dict(links)
        for one, other in combinations([self.members[rank].name for rank in self.engines], 2):
            ends[one, other], ends[other, one] = map(DirectLink, socket.socketpair())
        exchanges = {
            rank: Exchange(
                _core(engine).library,
                [None if each.rank == rank else ends[engine.stage.name, each.name] for each in self.members],
                self._spin_s,
            )
            for rank, engine in self.engines.items()
        }
        before, self._linked = self._linked, _Linked(exchanges, on_fault)
        for rank in self.engines.keys() - {0}:
            follow = partial(self._follow, rank, self._linked, before.threads.get(rank))
            thread = threading.Thread(target=follow, name=f"qplan {self.members[rank].device}", daemon=True)
            self._linked.threads[rank] = thread
            thread.start()

    def unlink(self, cause: BundleError | None = None) -> None:
        """From any thread. A call that is under way ends with `cause`."""
        self._linked.cut(cause or StageError(f"{self.members[0].place} was unlinked from its group", []))

    def waiting(self) -> list[str]:
        """The stages here that are asleep until another member sends or receives."""
        return [self.members[rank].name for rank, each in self._linked.exchanges.items() if each.is_waiting]

    def lead(self, command: Command, own: Callable[[], T]) -> T:
        """Has the others carry the command out, while the leader does its `own` part."""
        if self.is_whole and (self._linked.error or self._linked.process != os.getpid()):
            self.link({}, None)
        linked = self._linked
        if linked.error:
            raise linked.error.again()
        exchange = linked.exchanges[0]
        try:
            _core(self.engines[0]).join(exchange.handle)
            self._commands.send(exchange, command)
            result, refusal = _attempt(own)
            exchange.report()
        except Exception as error:
            raise linked.fail(self._blamed(0, exchange, error)).again() from error
        except BaseException:
            linked.fail(StageError(f"a pass of {self.members[0].place} was interrupted", []))
            raise
        if refusal:
            raise refusal
        return cast(T, result)

    def _follow(self, rank: int, linked: _Linked, predecessor: threading.Thread | None) -> None:
        if predecessor:
            predecessor.join()
        engine, exchange = self.engines[rank], linked.exchanges[rank]
        _core(engine).join(exchange.handle)
        try:
            while True:
                command = self._commands.receive(exchange)
                with self._guard(engine.stage, command):
                    _attempt(partial(_carry_out, engine, command))
                exchange.report()
        except Exception as error:
            linked.fail(self._blamed(rank, exchange, error))

    def _blamed(self, rank: int, exchange: Exchange, error: Exception) -> StageError:
        own = self.members[rank]
        if fault := exchange.fault:
            other = self.members[fault[0]].device
            return LostError(f"the link from {own.device} to {other} {fault[1]}", [other])
        if isinstance(error, StageError):
            return error
        return StageError(f"{own.place} failed: {gist(error)}", [own.device])


class _Linked:
    """A group's members here, from one `link` until the next."""

    def __init__(
        self,
        exchanges: Mapping[int, Exchange],
        on_fault: Callable[[StageError], object] | None,
        error: BundleError | None = None,
    ) -> None:
        self.exchanges, self._on_fault, self.error = exchanges, on_fault, error
        self.threads: dict[int, threading.Thread] = {}
        self.process = os.getpid()

    def fail(self, error: StageError) -> BundleError:
        """Returns the first failure, of which any later one is a consequence."""
        if self.error is None:
            self.error = error
            (self._on_fault or self.cut)(error)
        return self.error

    def cut(self, cause: BundleError) -> None:
        self.error = self.error or cause
        if self.process == os.getpid():  # the child of a fork shares its parent's sockets
            for exchange in self.exchanges.values():
                exchange.cut()


class GroupEngine(Engine):
    """A group whose leader is in this process. The members here stop when it is dropped."""

    def __init__(
        self,
        group: LocalGroup,
        around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """`around` encloses each call."""
        self._group, self._leader, self._around = group, group.engines[0], around
        super().__init__(group.members[0], 0, 0)  # the members keep the books
        weakref.finalize(self, group.unlink)

    def step(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk] = ()) -> Arrays:
        self._leader._check(chunks)
        return self._lead(Command(STEP, (), chunks, inputs), partial(self._leader.step, inputs, chunks))

    def fork(self, source: int, target: int) -> None:
        for slot in (source, target):
            self._leader._check([Chunk(slot, 0, 1)])
        self._lead(Command(FORK, (source, target)), partial(self._leader.fork, source, target))

    def free(self, slot: int) -> None:
        self._lead(Command(FREE, (slot,)), partial(self._leader.free, slot))

    def export_state(self, slot: int) -> State:
        raise self._immovable()

    def import_state(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        raise self._immovable()

    def _lead(self, command: Command, own: Callable[[], T]) -> T:
        with self._around():
            return self._group.lead(command, own)

    def _immovable(self) -> BundleError:
        return BundleError(
            f"{self.stage.place} shares its cache among a group, from which it cannot be moved;"
            " read the tokens again, or compile without a group"
        )

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        raise NotImplementedError("its members run its passes")


def _carry_out(engine: Engine, command: Command) -> None:
    if command.call == STEP:
        engine.step(command.inputs, command.chunks)
    else:
        {FORK: engine.fork, FREE: engine.free}[command.call](*command.slots)  # type: ignore[operator]


def _attempt(work: Callable[[], T]) -> tuple[T | None, BundleError | None]:
    """Its result, or its refusal of the input. A member that refuses alone is found to be out of step."""
    try:
        return work(), None
    except BundleError as error:
        if type(error) not in _OF_THE_INPUT:
            raise
        return None, error


def _core(engine: Engine) -> TvmEngine:
    """The engine that runs a member's library."""
    return cast("TvmEngine", engine.inner if isinstance(engine, ConvStateEngine) else engine)
