"""Writes the runner's part and each host's as folders, with an installer and, if asked, the wheels."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import BundleError
from ..format.manifest import FILE, File, Manifest, check_files
from ..format.requirements import requirements_on
from . import install
from .parts import MARKER, RUNNER, held_part, names_in, part_name

_ARCHES = ("aarch64", "x86_64")
_BACKPORT = re.compile(
    r"""^Requires-Dist: ([^;\n]+); *python(?:_full)?_version *<(=?) *["']3\.(\d+)[.0]*["']\s*$""",
    re.MULTILINE,
)
_GLIBC = range(17, 36)  # up to Ubuntu 22.04's; Debian 12 has 2.36


@dataclass(frozen=True)
class Wheels:
    python: str | None
    arches: Mapping[str, str]  # by part; "" for all the others

    @staticmethod
    def parse(python: str | None, platforms: Sequence[str], manifest: Manifest) -> "Wheels":
        if python and not re.fullmatch(r"3\.\d{1,2}", python):
            raise BundleError(f"--python {python}: write a version such as 3.11")
        names, arches = {"": "", RUNNER: RUNNER, **{host: part_name(host) for host in _hosts(manifest)}}, {}
        for text in platforms:
            name, _, arch = text.rpartition("=")
            if name not in names or arch not in _ARCHES:
                known = ", ".join(filter(None, names))
                raise BundleError(
                    f"--platform {text}: write {' or '.join(_ARCHES)}, after NAME= for one of {known}"
                )
            arches[names[name]] = arch
        return Wheels(python, arches)

    def download(self, name: str, part: Path) -> None:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += ["--python-version", self.python] if self.python else []
        if arch := self.arches.get(name, self.arches.get("")):
            command += [f"--platform=manylinux{tag}_{arch}" for tag in ("2014", *(f"_2_{n}" for n in _GLIBC))]
        # pip judges every marker by this Python and not by the board's, so those are judged here.
        wanted, asked = requirements_on(part / "requirements.txt", self.python, arch), list[str]()
        while wanted:
            asked += wanted
            download = [*command, "--dest", install.WHEELS, *asked]
            if (done := subprocess.run(download, cwd=part, capture_output=True, text=True)).returncode:
                last = done.stderr.strip().rpartition("\n")[2]
                raise BundleError(
                    f"{name}: pip cannot download its wheels ({last}); check --python and --platform"
                )
            wanted = (
                sorted({*_backports(part / install.WHEELS, self.python)} - {*asked}) if self.python else []
            )


def _backports(wheels: Path, python: str) -> Iterator[str]:
    """What these wheels need only on Pythons as old as that one."""
    for file in wheels.glob("*.whl"):
        with zipfile.ZipFile(file) as wheel:
            (name,) = (each for each in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", each))
            text = wheel.read(name).decode(errors="replace")
        for requirement, or_equal, minor in _BACKPORT.findall(text):
            if int(python[2:]) < int(minor) + len(or_equal):
                yield requirement.strip()


def pack(folder: Path, manifest: Manifest, output: Path, wheels: Wheels | None) -> Iterator[tuple[Path, int]]:
    """Yields each part and its bytes. One that is there already is replaced once the new one is whole."""
    if held_part(folder):
        raise BundleError(f"{folder}: it is one part already; pack the whole bundle")
    if output.resolve().is_relative_to(folder.resolve()):
        raise BundleError(f"{output}: it is inside the bundle; name a folder outside")
    hosts = [None, *_hosts(manifest)]
    for part in (output / part_name(host) for host in hosts):
        if part.exists() and held_part(part) is None:
            raise BundleError(f"{part}: it exists and is no part, so it is left alone; name another folder")
    check_files(folder, manifest.files, hashes=True)
    try:
        output.mkdir(parents=True, exist_ok=True)
        for host in hosts:
            with tempfile.TemporaryDirectory(prefix=".packing-", dir=output) as scratch:
                size = write_part(folder, manifest, host, new := Path(scratch, "new"), wheels)
                if (part := output / part_name(host)).exists():
                    part.rename(Path(scratch, "old"))
                new.rename(part)
            yield part, size
    except OSError as error:
        raise BundleError(f"{output}: {error.strerror}; free some space, or name another folder") from error


def write_part(folder: Path, manifest: Manifest, host: str | None, part: Path, wheels: Wheels | None) -> int:
    names = names_in(manifest, host)
    for path, name in {**names, FILE: FILE}.items():
        (part / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, part / path)
    shutil.copy(install.__file__, part / "install.py")
    (part / MARKER).write_text(f"{part_name(host)}\n")
    if wheels:
        wheels.download(part_name(host), part)
    files = {path: manifest.files[name] for path, name in names.items()}
    for added in sorted(filter(Path.is_file, part.rglob("*"))):
        if (name := added.relative_to(part).as_posix()) not in files:
            files[name] = File.of(added)
    listing = {
        "version": install.VERSION,
        "part": part_name(host),
        "files": {n: asdict(f) for n, f in files.items()},
    }
    (part / install.LISTING).write_text(json.dumps(listing, indent=1) + "\n")
    return sum(file.bytes for file in files.values())


def _hosts(manifest: Manifest) -> list[str]:
    return list(manifest.deployment.hosts) if manifest.deployment else []
