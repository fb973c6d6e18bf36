"""What editors, validators and shells need of qplan."""

import click
from click.shell_completion import get_completion_class

from qplan.report.schemas import NAMES


@click.command("schema")
@click.argument("name", type=click.Choice(NAMES))
def schema_command(name: str) -> None:
    """Print the JSON Schema of a target file, or of a bundle's manifest."""
    from qplan.report.schemas.generate import as_text

    click.echo(as_text(name), nl=False)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print the script that completes qplan's commands in a shell.

    In ~/.bashrc or ~/.zshrc: eval "$(qplan completion bash)", or zsh. In fish: qplan completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(context.find_root().command, {}, "qplan", "_QPLAN_COMPLETE").source())
