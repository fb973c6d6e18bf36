"""Installs the part that this file is in, or rolls the last install back. It needs only Python itself.

PREFIX/PART/current is a link to a release. It moves last, so a failed install changes nothing that runs.
"""

from __future__ import annotations  # so that an old Python gets as far as its refusal

import argparse
import fcntl
import grp
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

LISTING, VERSION, WHEELS = "part.json", 1, "wheels"
PREFIX = "/opt/qplan"
_COMPLETE = ".complete"
_OLDEST_PYTHON = (3, 10)


class InstallError(Exception):
    pass


def install(part: Path, home: Path, files: dict[str, str], own_python: bool) -> Path:
    identity = hashlib.sha256((part / LISTING).read_bytes() + bytes([own_python])).hexdigest()[:16]
    release = home / "releases" / identity
    if not (release / _COMPLETE).exists():
        shutil.rmtree(release, ignore_errors=True)
        try:
            _copy(part, release, files)
            _make_python(part, release, own_python)
            for unit in release.glob("*.service"):  # a copy, since the worker checks the original's hash
                (release / "systemd").mkdir(exist_ok=True)
                (release / "systemd" / unit.name).write_text(_fitted(unit.read_text(), home.parent))
            os.sync()  # a board may lose power at any moment
            (release / _COMPLETE).touch()
        except BaseException:
            shutil.rmtree(release, ignore_errors=True)
            raise
    if (old := _target(home / "current")) != release:
        if old:
            _point(home / "previous", old)
        _point(home / "current", release)
    for other in set(release.parent.iterdir()) - {release, _target(home / "previous")}:
        shutil.rmtree(other)
    return release


def roll_back(home: Path) -> Path:
    current, previous = _target(home / "current"), _target(home / "previous")
    if not (current and previous) or current == previous:
        raise InstallError(f"{home}: it has no earlier release to go back to")
    _point(home / "current", previous)
    _point(home / "previous", current)
    return previous


def _read_listing(part: Path) -> tuple[str, dict[str, str]]:
    """The part's name, and each file's hash."""
    try:
        listing = json.loads((part / LISTING).read_bytes())
        if listing["version"] != VERSION:
            raise InstallError(f"{part / LISTING}: it has another version; use the install.py beside it")
        name, files = listing["part"], {path: file["sha256"] for path, file in listing["files"].items()}
        paths = [PurePosixPath(path) for path in files]
        if not re.fullmatch(r"[\w-]+", name) or any(p.is_absolute() or ".." in p.parts for p in paths):
            raise ValueError("a path leaves the part")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InstallError(f"{part / LISTING}: it is damaged ({error}); copy the part again") from error
    return name, files


def _copy(part: Path, release: Path, files: dict[str, str]) -> None:
    for name, expected in files.items():
        if not (part / name).is_file():
            raise InstallError(f"{part / name}: it is missing; copy the part again")
        (copy := release / name).parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with (part / name).open("rb") as source, copy.open("wb") as target:
            while block := source.read(1 << 20):
                digest.update(block)
                target.write(block)
        if (found := digest.hexdigest()) != expected:
            raise InstallError(
                f"{part / name}: its SHA-256 is {found}, and should be {expected}; copy it again"
            )
    shutil.copy(part / LISTING, release)


def _fitted(unit: str, prefix: Path) -> str:
    """With only the groups that this machine has: systemd would not start it with another."""

    def known(line: re.Match[str]) -> str:
        return " ".join(name for name in line[0].split() if _is_group(name))

    return re.sub(r"(?<=\nSupplementaryGroups=).*", known, unit).replace(f"{PREFIX}/", f"{prefix}/")


def _is_group(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except KeyError:
        return False


def _make_python(part: Path, release: Path, own_python: bool) -> None:
    python = release / "venv/bin/python"
    if own_python:  # a link would lose a virtual environment's packages
        python.parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        return
    offline = ["--no-index", "--find-links", WHEELS] if (release / WHEELS).is_dir() else []
    for command, cure in (
        ([sys.executable, "-m", "venv", "venv"], "install python3-venv"),
        (
            [str(python), "-m", "pip", "install", "--quiet", *offline, "-r", "requirements.txt"],
            "for an offline board, pack with --wheels and its own --python and --platform",
        ),
    ):
        if (done := subprocess.run(command, cwd=release, capture_output=True, text=True)).returncode:
            last = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            raise InstallError(f"{part}: {command[2]} failed ({last}); {cure}")
    shutil.rmtree(release / WHEELS, ignore_errors=True)


def _target(link: Path) -> Path | None:
    return link.parent / link.readlink() if link.is_symlink() else None


def _point(link: Path, release: Path) -> None:
    new = link.with_name(f".{link.name}")
    new.unlink(missing_ok=True)
    new.symlink_to(release.relative_to(link.parent))
    new.replace(link)


def main() -> int:
    parser = argparse.ArgumentParser(description="Installs this part of a qplan bundle.")
    parser.add_argument("--prefix", type=Path, default=Path(PREFIX), metavar="DIR", help=f"default: {PREFIX}")
    parser.add_argument("--rollback", action="store_true", help="go back to the release before")
    parser.add_argument("--this-python", action="store_true", help="use its packages, and install none")
    arguments, part = parser.parse_args(), Path(__file__).resolve().parent
    try:
        if sys.version_info < _OLDEST_PYTHON:
            found, oldest = ("{}.{}".format(*version) for version in (sys.version_info, _OLDEST_PYTHON))
            raise InstallError(f"{sys.executable}: it is Python {found}; run this with {oldest} or later")
        name, files = _read_listing(part)
        if not re.fullmatch(r"[\w./+-]+", str(prefix := arguments.prefix.resolve()), re.ASCII):
            raise InstallError(f"{prefix}: it goes into a systemd unit; use only letters, digits and ./_+-")
        (home := prefix / name).mkdir(parents=True, exist_ok=True)
        with (home / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            release = (
                roll_back(home) if arguments.rollback else install(part, home, files, arguments.this_python)
            )
    except InstallError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(
            f"error: {error.filename or part}: {error.strerror}; try sudo, or another --prefix",
            file=sys.stderr,
        )
        return 2
    print(f"{home}/current is now the release {release.name}")
    for unit in release.glob("*.service"):
        print(f"run it: sudo cp {home}/current/systemd/{unit.name} /etc/systemd/system/")
        print(f"        sudo systemctl enable {unit.name} && sudo systemctl restart {unit.name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
