"""The options that commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import click
from click.shell_completion import CompletionItem

from qplan.cli import display
from qplan.data.formats import CACHE_TYPES, FORMATS
from qplan.data.plan import Method
from qplan.data.request import expanded
from qplan.data.target import OBJECTIVES


def _not_negative(_context: click.Context, _option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 <= number < math.inf:
        raise click.BadParameter(f"{number} is not a number from 0 up")
    return number


def _files(_context: click.Context, _option: click.Parameter, begun: str) -> list[CompletionItem]:
    return [CompletionItem(begun, type="file")]


class _Path(click.ParamType):
    """A path that a shell completes. Every check is left to the command, whose message has the cure."""

    name = "path"

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return expanded(value)  # a shell leaves the `~` of --target=~/edge.yaml

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type=self._kind)]


PATH, FOLDER = _Path("file"), _Path("dir")
progress_option = click.option(
    "--progress/--no-progress",
    default=None,
    expose_value=False,
    callback=lambda context, _option, wanted: context.meta.update({display.PROGRESS: wanted}),
    help="Show each step on standard error. Default: only on a terminal.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else, on standard output."
)
target_option = click.option(
    "--target",
    type=PATH,
    metavar="FILE",
    help="The devices and limits. Default: this machine.",
)
objective_option = click.option(
    "--objective", type=click.Choice(list(OBJECTIVES)), help="What to minimise. Default: balanced."
)
condition_option = click.option(
    "--condition",
    metavar="FIGURES",
    help="Plan for calibrated devices at, say, load=1.5,clock=80%. Where nothing is built, also: now.",
)
text_only_option = click.option(
    "--text-only", is_flag=True, help="Leave out the parts of a model that read images or sound."
)

_PLANNING_OPTIONS = [
    click.argument("model", shell_complete=_files),
    target_option,
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="SPEC",
        help="An input, as in 'x=float32[batch:1..8,3,224,224]'. Repeatable.",
    ),
    click.option(
        "--model-class",
        metavar="FILE.py:CALLABLE",
        help="Builds the module that a state dict is loaded into.",
    ),
    click.option("--trust", is_flag=True, help="Allow a file whose loading would run its own code."),
    click.option(
        "--adapter", metavar="DIR", shell_complete=_files, help="A LoRA adapter to merge into the weights."
    ),
    text_only_option,
    click.option(
        "--task",
        type=click.Choice(["generate"]),
        help="Treat a plain PyTorch module, token ids to logits, as a decoder.",
    ),
    click.option(
        "--preprocess",
        metavar="STEPS",
        help="Lets the bundle take image files, as in 'resize=256 crop=224 mean=0.5 std=0.5'."
        " Default: a Hugging Face model's own.",
    ),
    click.option("--labels", type=PATH, metavar="FILE", help="The classes' names: one a line, or JSON."),
    click.option(
        "--weights",
        type=click.Choice([*FORMATS]),
        help="Stored precision. Default: a quantised file's own; else fp32, or on TVM the 16 bits that hold a"
        " checkpoint exactly.",
    ),
    click.option(
        "--bits",
        type=float,
        callback=_not_negative,
        metavar="N",
        help="Integer weights with this mean number of bits, from 3 to 8, spent where they help most.",
    ),
    click.option(
        "--cache",
        type=click.Choice(CACHE_TYPES),
        help="Precision of the KV cache. Default: fp32 beside fp32 weights; int8 beside integer ones on TVM,"
        " if it loses little; else the engine's fastest.",
    ),
    click.option(
        "--activations",
        type=click.Choice(["fp32", "int8"]),
        help="int8 runs a vision model on integers. It needs --weights int8 and --samples.",
    ),
    click.option(
        "--samples",
        type=PATH,
        metavar="PATH",
        help="Text, an .npz of inputs or a folder of images, to verify, calibrate and measure quality on."
        " Default: built-in text.",
    ),
    click.option(
        "--max-kl",
        type=float,
        callback=_not_negative,
        metavar="NATS",
        help="Fail a quantised compile whose KL divergence from fp32 is higher. Default: 1.",
    ),
    click.option(
        "--draft",
        metavar="MODEL",
        shell_complete=_files,
        help="For speculative decoding: a smaller decoder, or `mtp` for the checkpoint's own"
        " multi-token prediction head.",
    ),
    objective_option,
    condition_option,
    click.option(
        "--split",
        metavar="a,b:4,c+d",
        help="Pin these devices in this order, each with some layers or with that many."
        " Those joined by + share each layer.",
    ),
    click.option("--prefill", metavar="SPLIT", help="As --split, for the prompt alone."),
    click.option("--decode", metavar="SPLIT", help="As --split, for the new tokens alone."),
    click.option(
        "--search",
        type=click.Choice(get_args(Method)),
        default="pgsam",
        help="exact finds the optimum of a small enough problem; greedy is a baseline. Default: pgsam.",
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the search and the quantiser."),
    click.option(
        "--lock",
        type=PATH,
        default="qplan.lock",
        metavar="FILE",
        help="Keeps what is measured: this machine's figures and its engines' timings. Default: qplan.lock.",
    ),
    click.option("--dump-dir", type=FOLDER, metavar="DIR", help="Write the graph after each pass, as text."),
    json_option,
    progress_option,
]


def planning_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_PLANNING_OPTIONS):
        command = option(command)
    return command
