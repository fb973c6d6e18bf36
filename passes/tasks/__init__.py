"""What a model is used for. Each task is a file here, and `base.Task` lists what the compiler asks of it."""

from qplan.passes.tasks.base import Task
from qplan.passes.tasks.causal_lm import CausalLM
from qplan.passes.tasks.forward import Forward
from qplan.passes.tasks.mtp_head import MtpHead
from qplan.passes.tasks.seq2seq import Seq2Seq
from qplan.passes.tasks.vision_lm import VisionLM

__all__ = ["CausalLM", "Forward", "MtpHead", "Seq2Seq", "Task", "VisionLM"]
