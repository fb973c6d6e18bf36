"""Which of a bundle's files each machine needs."""

from pathlib import Path

from ..errors import BundleError
from ..format.manifest import File, Manifest

RUNNER = "runner"
RUNNER_REQUIREMENTS = "requirements-runner.txt"
HOSTS = "hosts"  # the folder with one for each host
MARKER = "PART"  # in a part, a file that holds its name


def part_name(host: str | None) -> str:
    return RUNNER if host is None else f"host-{host}"


def names_in(manifest: Manifest, host: str | None) -> dict[str, str]:
    """The files of a host's part, or of the runner's: each one's path there, and in the whole bundle."""
    own = f"{HOSTS}/{host}/"
    if host is None:
        names = {name: name for name in manifest.files if not name.startswith(f"{HOSTS}/")}
        if names.pop(RUNNER_REQUIREMENTS, None):
            names["requirements.txt"] = RUNNER_REQUIREMENTS
        return names
    names = {name: name for name in manifest.files if name == "run.py" or name.startswith(("runtime/", own))}
    for name in [name for name in names if name.startswith(own) and "/" not in name[len(own) :]]:
        names[name[len(own) :]] = names.pop(name)  # its requirements and its unit go to the top
    return names


def files_for(folder: Path, manifest: Manifest, host: str | None) -> dict[str, File]:
    """What must be in `folder` to act as this host, or as the runner. It may be the whole bundle."""
    names = names_in(manifest, host)
    if (held := held_part(folder)) is None:
        return {name: manifest.files[name] for name in names.values()}
    if held != part_name(host):
        raise BundleError(f"{folder}: it holds only the part {held!a:.60}; use the part {part_name(host)!r}")
    return {path: manifest.files[name] for path, name in names.items()}


def held_part(folder: Path) -> str | None:
    marker = folder / MARKER
    return marker.read_text(errors="replace").strip() if marker.is_file() else None
