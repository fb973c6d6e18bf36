"""The `qplan` command. It imports torch and the engines only once a command needs them."""

import atexit
import gc

import click

from qplan import __version__
from qplan.cli.commands.building import compile_command, plan_command
from qplan.cli.commands.caching import cache_command
from qplan.cli.commands.calibrating import calibrate_command
from qplan.cli.commands.comparing import diff_command
from qplan.cli.commands.evaluating import eval_command
from qplan.cli.commands.explaining import explain_command
from qplan.cli.commands.hardware import presets_command, probe_command
from qplan.cli.commands.screening import screen_command
from qplan.cli.commands.tooling import completion_command, schema_command


@click.group(
    commands=[
        compile_command,
        plan_command,
        explain_command,
        diff_command,
        screen_command,
        eval_command,
        probe_command,
        calibrate_command,
        presets_command,
        cache_command,
        schema_command,
        completion_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="qplan %(version)s")
def main() -> None:
    """Plans, splits and compiles PyTorch models for edge devices.

    Exit status: 0 done, 2 bad input, 3 a limit is missed, 4 the stages do not match the model,
    5 `diff` found a change past its threshold.
    """
    # PyTorch and its traces are millions of objects. Searching them for cycles took a tenth of a compile.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
