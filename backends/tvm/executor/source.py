"""Gives each buffer of a program its memory, and writes the program as C."""

from collections import defaultdict
from collections.abc import Iterable

from qplan.backends.tvm.executor import arena
from qplan.backends.tvm.executor.sequence import Allocation, CallSequence, Statement
from qplan.templates import render


def write(program: CallSequence) -> str:
    """An output is computed where the caller gets it. What the data sizes is taken and given back in turn."""
    steps = program.steps + [
        Statement(f"TRY(give_output(p, {number}, &{output.type.name}, {{0}}));", (output.buffer,))
        for number, output in enumerate(program.outputs)
    ]
    uses: dict[Allocation, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for buffer in step.buffers:
            uses[buffer].append(at)
    addresses = {buffer: buffer.address for buffer in uses if buffer.address}
    before: dict[int, list[str]] = defaultdict(list)
    for number, (buffer, _) in enumerate(program.outputs):
        if buffer not in addresses:
            addresses[buffer] = name = f"output{number}"
            taking = f"take_output(p, {number}, &{buffer.type.name}, &{name})"
            before[uses[buffer][0]].append(f"void *{name}; TRY({taking});")
    for number, buffer in enumerate([each for each in uses if each not in addresses and each.type.late]):
        addresses[buffer] = name = f"scratch{number}"
        before[uses[buffer][0]].append(f"void *{name}; TRY(take_scratch(p, &{buffer.type.name}, &{name}));")
        before[uses[buffer][-1] + 1].insert(0, f"give_scratch(p, {name});")

    planned = [buffer for buffer in uses if buffer not in addresses]
    lifetimes = [arena.Lifetime(uses[each][0], uses[each][-1], each.type.typical_bytes) for each in planned]
    regions: dict[int, list[str]] = defaultdict(list)
    for buffer, region in zip(planned, arena.plan(lifetimes), strict=True):
        addresses[buffer] = f"arena[{region}]"
        regions[region].append(buffer.type.name)

    lines = []
    for at, step in enumerate(steps):
        lines += [*before[at], step.code.format(*(addresses[buffer] for buffer in step.buffers))]
    return render(
        "executor/stage.c",
        kernels=program.kernels.values(),
        constants=[_escaped(data) for data in program.constants],
        outputs=len(program.outputs),
        weight_bytes=program.weight_bytes,
        sizes=program.sizes,
        regions=[_largest(regions[region]) for region in range(len(regions))],
        steps=filter(None, lines),
    )


def _largest(types: Iterable[str]) -> str:
    sizes = [f"bytes_of(p, &{name})" for name in dict.fromkeys(types)]
    return f"LARGEST({', '.join(sizes)})" if sizes[1:] else sizes[0]


def _escaped(data: bytes) -> str:
    return ("x" + data.hex("x")).replace("x", r"\x") if data else ""
