"""`qplan cache`: shows, clears and limits the build cache."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

import click

from qplan.cli import display
from qplan.cli.options import json_option
from qplan.cli.refusals import reporting
from qplan.data.units import format_bytes
from qplan.errors import QplanError

if TYPE_CHECKING:
    from qplan.build.cache.store import Store


@click.group("cache", invoke_without_command=True)
@json_option
@click.pass_context
def cache_command(context: click.Context, as_json: bool) -> None:
    """Show the build cache: its folder, size and entries."""
    if context.invoked_subcommand:
        return
    from qplan.build.cache.store import Kind

    with _opened() as store:
        size, counts = store.usage()
    entries = {kind: counts[kind] for kind in get_args(Kind)}
    if as_json:
        shown = {"folder": str(store.folder), "bytes": size, "limit_bytes": store.limit_bytes}
        display.echo(json.dumps({**shown, "entries": entries}))
    elif store.enabled:
        display.echo(f"{store.folder}: {format_bytes(size)} of at most {format_bytes(store.limit_bytes)}")
        display.echo("entries: " + ", ".join(f"{kind} {count}" for kind, count in entries.items()))
    else:
        display.echo(f"{store.folder}: off; `qplan cache limit SIZE` turns it on")


@cache_command.command("clear")
def clear_command() -> None:
    """Remove every entry. Bundles and lock files are not touched."""
    with _opened() as store:
        size, _ = store.usage()
        store.clear()
    display.echo(f"{store.folder}: freed {format_bytes(size)}")


@cache_command.command("limit")
@click.argument("size")
def limit_command(size: str) -> None:
    """Keep the cache within SIZE, such as 5GiB, from now on. 0 empties it and turns it off."""
    from qplan.target.quantities import SIZE

    with _opened() as store:
        try:
            store.set_limit(round(SIZE.parse(size)))
        except ValueError as error:
            raise QplanError(f"cache limit: {error}") from error
    state = f"at most {format_bytes(store.limit_bytes)}" if store.enabled else "off"
    display.echo(f"{store.folder}: {state}")


@contextlib.contextmanager
def _opened() -> Iterator["Store"]:
    from qplan.build.cache.store import Store, default_folder

    with reporting():
        if (folder := default_folder()) is None:
            raise QplanError("the build cache: this user has no home folder; set XDG_CACHE_HOME")
        try:
            yield Store(folder)
        except OSError as error:
            raise QplanError(f"{folder}: {error.strerror}; set XDG_CACHE_HOME to another folder") from error
