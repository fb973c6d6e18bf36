"""What users do to the folder of an installed bundle."""

import dataclasses
import io
import json
import os
import shutil
import subprocess

import numpy as np

from qplan.runtime.format.manifest import File


def install(bundle, folder):
    return shutil.copytree(bundle, folder, ignore=shutil.ignore_patterns("__pycache__"))


def amend(folder, name, content):
    """Makes it another bundle, whose manifest lists this file as it now is."""
    (folder / name).write_bytes(content)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][name] = dataclasses.asdict(File.of(folder / name))
    (folder / "manifest.json").write_text(json.dumps(manifest))


def spoil_known_answer(folder):
    """As if this hardware computed something else."""
    with np.load(folder / "check.npz") as known:
        arrays = {name: -array if name.startswith("out.") else array for name, array in known.items()}
    np.savez(file := io.BytesIO(), **arrays)
    amend(folder, "check.npz", file.getvalue())


def largest(folder, pattern):
    return max(filter(os.path.isfile, folder.glob(pattern)), key=os.path.getsize)


def zero_in_place(path):
    """It keeps its size and its time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy_over(bundle, folder):
    subprocess.run(["cp", "-r", f"{bundle}/.", folder], check=True)
