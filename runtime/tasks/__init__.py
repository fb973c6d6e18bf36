"""Each task's pre- and post-processing: all that lies between a caller's values and the executor's phases."""

import importlib

from ..format.manifest import Manifest
from ..format.phases import TaskName
from ..integrity.files import Files
from .base import TaskRunner

# The class in the module of each task's name. Only the one that a bundle needs is imported.
_CLASSES: dict[TaskName, str] = {
    "forward": "ForwardRunner",
    "causal_lm": "CausalLMRunner",
    "seq2seq": "Seq2SeqRunner",
    "vision_lm": "VisionLMRunner",
}


def open_task(manifest: Manifest, files: Files) -> TaskRunner:
    module = importlib.import_module(f".{manifest.task}", __package__)
    return getattr(module, _CLASSES[manifest.task])(manifest, files)
