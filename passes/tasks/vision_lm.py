"""A decoder that also reads images, such as SmolVLM, Gemma 3 or Qwen3-VL.

Its tower is a network of its own, which reads one tile in the phase `vision`. The runner gives the tower's
results to the decoder beside the tile's tokens, so a pass of text never touches it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from qplan.data.inputs import axes_of
from qplan.data.profile import Profile
from qplan.data.target import PREFILL_CHUNK, Target, Workload
from qplan.errors import QplanError
from qplan.passes.inputs import images
from qplan.passes.layers import LayerNodes
from qplan.passes.lazy import dense
from qplan.passes.program import Program
from qplan.passes.quiet import quiet
from qplan.passes.tasks.base import Traceable, Usage
from qplan.passes.tasks.causal_lm import CausalLM
from qplan.passes.tasks.forward import Forward
from qplan.passes.vision import costs, decoder, processor, tower
from qplan.passes.vision.refusal import TEXT_ONLY, refusal
from qplan.runtime.format.manifest import AxisEntry, Manifest
from qplan.runtime.format.phases import TaskName
from qplan.runtime.format.vision import FEATURES, PatchedImage, TiledImage, VisionEntry
from qplan.runtime.inputs import pictures, tiles

_IMAGE_TOKENS = 2048  # the most of one image where its size decides, unless the workload says: 2 megapixels
_PLANNED_SIZES = ((480, 640), (120, 160), (30, 160))  # the first that leaves room in the context


class Seen(NamedTuple):
    """PyTorch's answer to a prompt with images."""

    features: np.ndarray  # of all its tiles
    logits: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Tower(Forward):
    @contextmanager
    def traceable(self, max_context: int) -> Iterator[Traceable]:
        yield Traceable(self.module, self.inputs, (FEATURES,), tower.PREFIX)


@dataclass(frozen=True, kw_only=True)
class VisionLM(CausalLM):
    """Its cases, for quantisation and for verifying the cache, are text."""

    name: ClassVar[TaskName] = "vision_lm"

    vision: VisionEntry
    image_processor: Any  # transformers' own
    whole_processor: Any  # the one that also spells an image out; None without a tokenizer

    @property
    def tower(self) -> Tower:
        vision, module = self.vision, tower.tower_of(self.module, self.vision.tiling)
        inputs = tower.inputs_of(vision.tiling, vision.tile_tokens, self._planned.tile_tokens)
        return Tower(self.place, module, lambda given: module(**given), inputs)

    @property
    def encoder_passes(self) -> int:
        return self._planned.tiles

    def fit(self, target: Target) -> tuple[Self, Target]:
        """The planned prompt is one image, and `prompt_tokens` of text as far as the context has room."""
        task, stated = self._within(target.workload.image_tokens), target.workload
        context = min(stated.max_context or math.inf, self.max_positions or math.inf)
        grids = {size: tiles.grid_of(task.vision, *size) for size in _PLANNED_SIZES}
        roomy = (size for size, grid in grids.items() if grid.tokens + stated.new_tokens < context)
        grid = grids[size := next(roomy, _PLANNED_SIZES[-1])]
        if grid.tokens + 2 > context:
            raise QplanError(
                f"{self.place}: even a small image takes {grid.tokens} tokens, and the context is {context};"
                f" raise workload.max_context, or {TEXT_ONLY}"
            )
        text = int(max(1, min(stated.prompt_tokens, context - stated.new_tokens - grid.tokens)))
        new = int(min(stated.new_tokens, context - grid.tokens - text))
        note = (
            f"workload: the prompt is taken as one {size[1]}×{size[0]} image, which is {grid.tokens} tokens"
            f" in {grid.tiles} {'tiles' if grid.tiles > 1 else 'tile'}, and {text} tokens of text"
        )
        workload = replace(stated, prompt_tokens=grid.tokens + text, new_tokens=new)
        target = task._with_whole_tiles(replace(target, workload=workload, notes=(*target.notes, note)))
        return CausalLM.fit(replace(task, vision=replace(task.vision, planned_size=size)), target)

    @contextmanager
    def traceable(self, max_context: int) -> Iterator[Traceable]:
        inputs = decoder.inputs_of(self.vision, max_context)
        with decoder.stateless(self.module, self.vision, max_context) as module:
            yield Traceable(module, inputs, ("logits",), decoder.PREFIX, max_context)

    def profile(self, program: Program, layers: tuple[LayerNodes, ...], target: Target) -> Profile:
        return costs.profile_on(program, layers, target, self.encoder_passes)

    def request(self, program: Program, workload: Workload) -> dict[str, Any]:
        planned = {"image_tokens": self._planned.tokens, "image_tiles": self._planned.tiles}
        return super().request(program, workload) | planned

    def describe(self, contents: Manifest, program: Program, workload: Workload, folder: Path) -> Manifest:
        axes = {name: AxisEntry(x.low, x.high, x.typical) for name, x in axes_of(self.tower.inputs).items()}
        return replace(super().describe(contents, program, workload, folder), vision=self.vision, axes=axes)

    def requirements(self, contents: Manifest) -> set[str]:
        return super().requirements(contents) | {images.REQUIREMENT}

    def usage(self, contents: Manifest) -> Usage:
        if self.tokenizer_json is None:
            return super().usage(contents)
        return Usage(
            ['generate --image photo.jpg --prompt "What is in this picture?"', "serve"],
            'print(model.generate("What is in this picture?", images=["photo.jpg"]).text)',
        )

    def see(self, ids: list[int], pixels: list[np.ndarray]) -> Seen:
        """Runs the model's own forward, on a prompt that has the tokens of these tiles."""
        like = self.image_processor(pictures.made_up(8, 200), return_tensors="np")
        given = {
            name: torch.tensor(x) for name, x in processor.eager_inputs(self.vision, pixels, like).items()
        }
        tokens = torch.tensor([ids])
        given |= decoder.type_ids(self.module, tokens == self.vision.token_id)
        with quiet(), torch.no_grad():
            output = self.module(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **given
            )
            return Seen(
                dense(tower.features_in(output.image_outputs)).numpy(), dense(output.logits)[0].numpy()
            )

    @property
    def _planned(self) -> tiles.TileGrid:
        return tiles.grid_of(self.vision, *self.vision.planned_size)

    def _within(self, stated: int | None) -> Self:
        """With a limit on an image's tokens, where those follow its size. A stated one scales images down."""
        if not isinstance(tiling := self.vision.tiling, PatchedImage):
            return self._with_fewer_tiles(stated) if stated else self
        cell = (tiling.patch * tiling.merge) ** 2
        most = min(tiling.most_pixels, (stated or _IMAGE_TOKENS) * cell)
        if stated:
            tiling = replace(tiling, least_pixels=min(tiling.least_pixels, most), most_pixels=most)
        # Rounding a small or narrow image up to whole cells can pass the processor's own limit.
        rounded = (tiles.grid_of(replace(self.vision, tiling=tiling), 1, wide).tokens for wide in (1, 2, 16))
        return replace(
            self, vision=replace(self.vision, tiling=tiling, tile_tokens=max(most // cell, *rounded))
        )

    def _with_fewer_tiles(self, most_tokens: int) -> Self:
        """As if the processor had been given the largest `longest_edge` at which a square image fits."""
        vision, tiling = self.vision, self.vision.tiling
        if most_tokens < vision.tile_tokens:
            raise QplanError(
                f"{self.place}: an image takes at least {vision.tile_tokens} tokens, and"
                f" workload.image_tokens is {most_tokens}; raise it"
            )
        if not isinstance(tiling, TiledImage) or tiles.grid_of(vision, 1, 1).tokens <= most_tokens:
            return self
        along = max(1, math.isqrt(most_tokens // vision.tile_tokens - 1))  # one more tile shows the whole
        vision = replace(vision, tiling=replace(tiling, longest=along * tiling.side))
        if vision.layouts:
            vision = processor.with_spelling(vision, self.whole_processor, self.place)
        return replace(self, vision=vision)

    def _with_whole_tiles(self, target: Target) -> Target:
        """Tokens that attend to each other must share a pass, so a static graph must be as wide as a tile."""
        if not self.vision.bidirectional:
            return target
        if (count := self.vision.tile_tokens) > PREFILL_CHUNK:
            cause = f"{count} tokens of an image attend to each other, and a pass takes {PREFILL_CHUNK}"
            raise refusal(self.place, cause)
        narrow = {name: x for name, x in target.devices.items() if x.static_shapes and x.chunk < count}
        return replace(
            target,
            devices={**target.devices, **{name: replace(x, chunk=count) for name, x in narrow.items()}},
            notes=(
                *target.notes,
                *(f"{name}: its chunk is raised to an image's {count} tokens" for name in narrow),
            ),
        )
