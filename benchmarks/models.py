"""A model under test, and the work folder that keeps what is made from it."""

import fcntl
import functools
import json
import math
import random
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info
from shell import BenchmarkError, note

_NEEDED = (".json", ".safetensors", ".txt", ".jinja")


@dataclass(frozen=True)
class Model:
    name: str  # on the hub, or a folder
    work: Path  # shared by all models
    trained: bool = True  # or else its weights are random

    @property
    def label(self) -> str:
        return Path(self.name).name

    @property
    def folder(self) -> Path:
        return self.work / self.label

    @functools.cached_property
    def source(self) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name).resolve()
        try:
            # File by file, since some mirrors of the hub cannot list a tree.
            names = (file.rfilename for file in model_info(self.name).siblings)
            for name in (name for name in names if name.endswith(_NEEDED) and "/" not in name):
                hf_hub_download(self.name, name)
            return Path(hf_hub_download(self.name, "config.json")).parent
        except (OSError, ValueError) as error:
            cause = type(error).__name__
            raise BenchmarkError(
                f"{self.name}: no such folder, and the hub gave {cause}; check the name"
            ) from None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return json.loads((self.source / "config.json").read_text())

    @property
    def max_positions(self) -> int:
        return self.config.get("max_position_embeddings") or self.config["n_positions"]

    @property
    def width(self) -> int:
        return self.config.get("hidden_size") or self.config["n_embd"]

    @property
    def head_size(self) -> int:
        heads = self.config.get("num_attention_heads") or self.config["n_head"]
        return self.config.get("head_dim") or self.width // heads

    @functools.cached_property
    def shapes(self) -> list[list[int]]:
        """Of every stored tensor, from the safetensors headers."""
        shapes = []
        for path in self.source.glob("*.safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
            shapes += [item["shape"] for item in header.values() if "shape" in item]
        return shapes

    @property
    def fp32_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    def prefill_flops(self, tokens: int) -> int:
        """The layers' matrices and causal attention. The vocabulary's matrix is needed for one row only."""
        config = self.config
        matrices = sum(math.prod(s) for s in self.shapes if len(s) == 2 and config["vocab_size"] not in s)
        layers = config.get("num_hidden_layers") or config["n_layer"]
        return 2 * tokens * matrices + 2 * tokens**2 * layers * self.width

    def prompt(self, tokens: int, seed: object) -> list[int]:
        """Random ids, so that no runtime finds a prefix of it in its cache."""
        generator = random.Random(f"{tokens} {seed}")
        return [generator.randrange(self.config["vocab_size"]) for _ in range(tokens)]

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Calls `make` with a path to write, unless an earlier run has finished doing so."""
        path, draft = self.folder / name, self.folder / "unfinished" / name
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.with_name(f"{name}.busy").open("w") as busy:
            fcntl.flock(busy, fcntl.LOCK_EX)  # several runs may prepare side by side
            if not path.exists():
                note(f"{self.label}: making {name}")
                shutil.rmtree(draft, ignore_errors=True)
                make(draft)
                draft.rename(path)
        return path
