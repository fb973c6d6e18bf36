"""How each quantisation method lays a matrix out in safetensors files.

transformers' own loaders need large packages for some of these, and widen the whole model for the rest.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qplan.passes.load.quantised_folder.grid import FP4_RANGE, Grid, as_scales, doubled_fp4, unpacked

Settings = Mapping[str, Any]  # a `quantization_config`
Parts = Mapping[str, Tensor]  # a matrix's tensors, by what follows its stem in their names

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the field of a word that holds each of eight neighbouring rows


def gptq(parts: Parts, settings: Settings) -> Grid:
    """Transposed, with the codes packed along the inputs and the zero points along the outputs."""
    words, packed_zeros, steps = _words(parts["qweight"]), _words(parts["qzeros"]), parts["scales"].T
    rows, bits = len(steps), 32 * packed_zeros.shape[1] // len(steps)
    columns = 32 * len(words) // bits
    if layout_of(settings) == "gptq_v2":
        zeros = unpacked(packed_zeros, bits, rows)
    elif 32 % bits:  # the first version stores each zero point less one
        zeros = (unpacked(packed_zeros, bits, rows) + 1) % 2**bits
    else:  # and GPTQModel takes that from whole words, so a zero borrows from its neighbour
        zeros = unpacked(packed_zeros + (2**32 - 1) // (2**bits - 1), bits, rows)
    if words.shape[1] != rows:
        raise ValueError("its codes and its scales differ in their number of outputs")
    return Grid(
        f"GPTQ {bits}-bit",
        (rows, columns),
        bits,
        lambda some: unpacked(words[:, some].T, bits, columns),
        (0, 2**bits - 1),
        steps,
        (1, _run(columns, steps.shape[1], settings.get("group_size"))),
        zeros.T,
        parts.get("g_idx"),
    )


def awq(parts: Parts, settings: Settings) -> Grid:
    """Transposed, with the codes and the zero points packed along the outputs."""
    words, steps = _words(parts["qweight"]), parts["scales"].T

    def fields(packed: Tensor) -> Tensor:
        return unpacked(packed, 4, 8 * packed.shape[1]).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

    def codes(some: slice) -> Tensor:
        first = some.start // 8
        return fields(words[:, first : math.ceil(some.stop / 8)])[
            some.start - 8 * first : some.stop - 8 * first
        ]

    block = 1, _run(len(words), steps.shape[1], settings.get("group_size"))
    shape, zeros = (8 * words.shape[1], len(words)), fields(_words(parts["qzeros"]))
    return Grid("AWQ 4-bit", shape, 4, codes, (0, 15), steps, block, zeros)


def packed_tensors(parts: Parts, settings: Settings) -> Grid:
    """compressed-tensors' integers in words, with the zero points packed along the rows; or its FP4."""
    words, steps = parts["_packed"], as_scales(parts["_scale"])
    if words.dtype == torch.uint8:
        overall = parts.get("_global_scale")
        return _fp4("MXFP4", words, steps) if overall is None else _fp4("NVFP4", words, steps / overall)
    shape = tuple(parts["_shape"].tolist())
    bits = _integer_bits(settings, lambda each: math.ceil(shape[-1] * each / 32) == _words(words).shape[-1])
    if words.shape[:-1] != shape[:-1]:
        raise ValueError(f"its codes do not suit a matrix of {list(shape)}")
    steps, block = _blocks(shape, steps, settings)
    zeros, half = parts.get("_zero_point", torch.zeros(steps.shape, dtype=torch.int8)), 2 ** (bits - 1)
    if zeros.dtype == torch.int32:
        zeros = unpacked(zeros.mT, bits, shape[-2]).mT
    else:
        zeros = zeros.reshape(steps.shape).short() + half

    def codes(some: slice) -> Tensor:
        return unpacked(words[some], bits, shape[-1])

    label = f"compressed-tensors {bits}-bit"
    return Grid(label, shape, bits, codes, (0, 2 * half - 1), steps, block, zeros, parts.get("_g_idx"))


def scaled_bytes(parts: Parts, settings: Settings) -> Grid:
    """FP8 or int8 in the matrix's own shape, with scales for the whole, for rows, or for blocks."""
    codes = parts[""]
    stored = parts["_scale_inv" if "_scale_inv" in parts else "_scale"]  # both multiply the codes
    steps, block = _blocks(codes.shape, as_scales(stored), settings)
    if codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        return Grid("FP8", tuple(codes.shape), 8, codes.__getitem__, None, steps, block)
    if codes.dtype != torch.int8 or not weight_groups(settings):
        raise ValueError(f"it is {codes.dtype}, and has scales")
    bits, zeros = _integer_bits(settings, lambda _: True), parts.get("_zero_point")
    return Grid(
        f"compressed-tensors {bits}-bit",
        tuple(codes.shape),
        bits,
        codes.__getitem__,
        (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        steps,
        block,
        None if zeros is None else zeros.reshape(steps.shape),
        parts.get("_g_idx"),
    )


def mxfp4(parts: Parts, _: Settings) -> Grid:
    """All the experts in one tensor, with an axis for the blocks of a row."""
    return _fp4("MXFP4", parts["_blocks"].flatten(-2), as_scales(parts["_scales"]))


def layout_of(settings: Settings) -> str | None:
    """The variant of its method."""
    key = {"gptq": "checkpoint_format", "awq": "version"}.get(settings["quant_method"], "format")
    found = settings.get(key) or settings.get("format")
    return str(found).lower() if found else None


def weight_groups(settings: Settings) -> list[Settings]:
    """Those of compressed-tensors' `config_groups` that quantise weights."""
    return [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _fp4(label: str, content: Tensor, steps: Tensor) -> Grid:
    shape = *content.shape[:-1], 2 * content.shape[-1]
    block = 1, shape[-1] // steps.shape[-1]
    return Grid(label, shape, 4, lambda some: doubled_fp4(content[some]), FP4_RANGE, steps / 2, block)


def _words(packed: Tensor) -> Tensor:
    if packed.dtype != torch.int32:
        raise ValueError(f"it is packed into {packed.dtype}, and not into int32")
    return packed


def _integer_bits(settings: Settings, suits: Callable[[int], bool]) -> int:
    stated = (group["weights"] for group in weight_groups(settings))
    if not (
        found := [x["num_bits"] for x in stated if x.get("type", "int") == "int" and suits(x["num_bits"])]
    ):
        raise ValueError("no group of its config has that number of bits")
    return max(found)


def _blocks(shape: tuple[int, ...], steps: Tensor, settings: Settings) -> tuple[Tensor, tuple[int, int]]:
    """The scales with an axis for each of the matrix's, and the size of the block that each covers."""
    steps = steps.reshape(*steps.shape, *[1] * (len(shape) - steps.ndim))
    stated = [settings.get("weight_block_size")]
    for each in (group["weights"] for group in weight_groups(settings)):
        stated += [each.get("block_structure"), (1, each.get("group_size"))]
    sizes = [pair for pair in stated if pair]
    down, across = (_run(shape[at], steps.shape[at], *(pair[at] for pair in sizes)) for at in (-2, -1))
    return steps, (down, across)


def _run(length: int, count: int, *stated: int | None) -> int:
    """The length of each of `count` runs. The last may be short, so a stated one goes before the quotient."""
    fitting = (each for each in stated if each and math.ceil(length / each) == count)
    return min(length, next(fitting, max(1, length // count)))
