"""The names of a bundle's phases, and which of them each task runs."""

from typing import Literal

ENCODE, PREFILL, DECODE, FORWARD = "encode", "prefill", "decode", "forward"
VISION = "vision"  # a tower's pass over one tile of an image

TaskName = Literal["forward", "causal_lm", "seq2seq", "vision_lm"]
PHASES: dict[TaskName, tuple[str, ...]] = {
    "forward": (FORWARD,),
    "causal_lm": (PREFILL, DECODE),
    "seq2seq": (ENCODE, PREFILL, DECODE),
    "vision_lm": (VISION, PREFILL, DECODE),
}
