"""Gives each weight of a transformers module its tensor of a GGUF file, and undoes what the converter did."""

import re
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from qplan.errors import QplanError
from qplan.passes.load.formats import AGAIN
from qplan.passes.load.gguf_file.architectures import ARCHITECTURES, ROPE_FACTORS, Metadata
from qplan.passes.load.gguf_file.header import OTHER_FILE
from qplan.passes.load.gguf_file.tensors import Tensors

_EXPERTS = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?")
# Names that the converter changes before it looks them up.
_RESPELT = {".dt_bias": ".dt_proj.bias", ".sinks": ".sinks.weight", ".layer_scalar": ".layer_scalar.weight"}
# Matrices of one input, which some files hold one above the other.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def fill(module: Any, architecture: str, settings: Metadata, tensors: Tensors) -> None:
    """Refuses unless every weight has found its tensor, and every tensor its weight."""
    reader, made = _Reader(module, architecture, settings.place, tensors), dict[Tensor, Tensor]()
    for path, hollow in module.state_dict(keep_vars=True).items():
        if hollow not in made:  # tied weights stay tied
            weight = reader.weight(path)
            if weight.shape != hollow.shape:
                if weight.squeeze().shape != hollow.squeeze().shape:
                    raise QplanError(
                        f"{settings.place}: its tensor for {path} is {list(weight.shape)}, and its metadata"
                        f" make that {list(hollow.shape)}; {AGAIN}"
                    )
                weight = weight.reshape(hollow.shape)
            made[hollow] = nn.Parameter(weight, False) if isinstance(hollow, nn.Parameter) else weight
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, made[hollow])
    if ROPE_FACTORS in tensors.unused:  # Llama 3's scaling, as a divisor for each frequency
        factors = tensors.settings(ROPE_FACTORS)
        for name, frequencies in module.named_buffers():
            if name.endswith("inv_freq"):
                frequencies /= factors
    # The blocks past the model's own predict further tokens, and have no part in its answer.
    further = range(module.config.num_hidden_layers, settings("block_count"))
    # Nor have the projections that some files keep for blocks which read an earlier one's keys and values.
    sharing = range(further.start - getattr(module.config, "num_kv_shared_layers", 0), further.start)
    prefixes = *(f"blk.{at}." for at in further), *(f"blk.{at}.attn_{x}" for at in sharing for x in "kv")
    if unused := sorted(name for name in tensors.unused if not name.startswith(prefixes)):
        raise QplanError(
            f"{settings.place}: {type(module).__name__} has no use for {len(unused)} of its tensors, such as"
            f" {unused[0][:100]!r}, so a bundle would be only a part of the model; {OTHER_FILE}"
        )


class _Reader:
    def __init__(self, module: Any, architecture: str, place: str, tensors: Tensors) -> None:
        self._module, self._config, self._place, self._tensors = module, module.config, place, tensors
        self._architecture = ARCHITECTURES[architecture]
        (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._names = gguf.get_tensor_name_map(code, self._config.num_hidden_layers)
        self._rows = {self._name_of(path): len(weight) for path, weight in module.named_parameters()}

    def weight(self, path: str) -> Tensor:
        if found := _EXPERTS.fullmatch(path):
            return self._experts(self._module.get_submodule(path.rpartition(".")[0]), *found.groups())
        weight = self._take(self._name_of(path))
        if ".linear_attn." in path:
            return self._of_delta_net(path.partition(".linear_attn.")[2].partition(".")[0], weight)
        if self._architecture.norms_plus_one and path.endswith("norm.weight"):
            return weight - 1
        if self._architecture.pairs_neighbours and re.search(r"\.[qk]_proj\.", path):
            return weight.index_select(0, _transposed(len(weight), self._config.head_dim // 2, 2))
        return weight

    def _name_of(self, path: str) -> str:
        spelt = (path.removesuffix(end) + new for end, new in _RESPELT.items() if path.endswith(end))
        return self._names.get_name(next(spelt, path), (".weight", ".bias")) or path

    def _take(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._tensors.take(name)
        for whole, parts in _FUSED.items():
            for part in parts:
                if f".{part}." in name and (fused := name.replace(part, whole)) in self._tensors:
                    sizes = [self._rows[name.replace(part, each)] for each in parts]
                    return self._tensors.take(fused).split(sizes)[parts.index(part)]
        raise QplanError(
            f"{self._place}: it lacks the tensor {name}, which {type(self._module).__name__} needs;"
            f" {OTHER_FILE}"
        )

    def _experts(self, owner: Any, block: str, kind: str, bias: str | None) -> Tensor:
        def name(part: str) -> str:
            return f"blk.{block}.ffn_{part}_exps.{'bias' if bias else 'weight'}"

        if kind == "down" or name(kind) in self._tensors:
            weight = self._take(name(kind))
        elif getattr(owner, "is_concatenated", True):
            weight = torch.cat([self._take(name("gate")), self._take(name("up"))], 1)
        else:
            weight = torch.stack([self._take(name("gate")), self._take(name("up"))], 2).flatten(1, 2)
        return weight.transpose(1, 2) if owner.is_transposed and not bias else weight

    def _of_delta_net(self, part: str, weight: Tensor) -> Tensor:
        """The file lists the first value head of each key head, then the second; the class groups them."""
        config = self._config
        keys, values, size = (
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_value_head_dim,
        )
        heads = _transposed(values, values // keys, keys)
        channels = (heads[:, None] * size + torch.arange(size)).flatten()
        match part:
            case "A_log":
                return weight.neg().log()[heads]
            case "dt_bias" | "in_proj_a" | "in_proj_b":
                return weight.index_select(0, heads)
            case "in_proj_qkv" | "in_proj_z" | "conv1d":  # the values come last
                ahead = len(weight) - len(channels)
                return weight.index_select(0, torch.cat([torch.arange(ahead), ahead + channels]))
            case "out_proj":
                return weight.index_select(1, channels)
        return weight


def _transposed(count: int, rows: int, columns: int) -> Tensor:
    """The order that reads each run of `rows` × `columns` places by columns."""
    return torch.arange(count).reshape(-1, rows, columns).mT.flatten()
