"""The three ways to calibrate: here, by writing a kit for another machine, and from that kit's results."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from qplan.calibration.job import CalibrationJob
from qplan.calibration.results import Results, read_results
from qplan.data.machine import is_native
from qplan.data.target import Device, Target
from qplan.errors import QplanError
from qplan.runtime.calibration import processor
from qplan.runtime.calibration.kit import write_kit
from qplan.runtime.errors import BundleError
from qplan.runtime.telemetry.meters import open_meter
from qplan.target.calibration import may_be
from qplan.target.values import suggest

Progress = Callable[[str], None]
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_RUN_PY = '''"""Times this kit on the device: python run.py > results.json"""

import sys
from pathlib import Path

from runtime.calibration.cli import main

sys.exit(main(Path(__file__).resolve().parent))
'''


def chosen(target: Target, names: Sequence[str]) -> list[Device]:
    """Those named, or else all that a bundle can run on."""
    for name in names:
        if name not in target.devices:
            raise QplanError(
                f"--device {name}: the target has no such device; {suggest(name, target.devices)}"
            )
    devices = [device for name, device in target.devices.items() if name in names or not names]
    if (stuck := [device for device in devices if device.plan_only]) and (names or stuck == devices):
        raise QplanError(f"{stuck[0].place}: it can only be planned for: {stuck[0].plan_only}")
    return [device for device in devices if not device.plan_only]


def measure_here(target: Target, job: CalibrationJob, progress: Progress) -> tuple[Results, list[str]]:
    """In a process of its own, which like a bundle's has no PyTorch in it."""
    here = [device for device in job.devices if _is_here(device, target)]
    notes = [
        f"{device.name} is on another machine; use --device {device.name} --kit DIR"
        for device in job.devices
        if device not in here
    ]
    if not here:
        raise QplanError(f"{target.source}: {notes[0]}")
    if job.meter not in ("auto", "model"):
        try:
            open_meter(job.meter)
        except BundleError as error:
            raise QplanError(f"--meter: {error}") from None
    with _writing(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="qplan-kit-") as name:
        folder = Path(name)
        notes += _write_kit(target, replace(job, devices=here), folder, progress)
        progress("timing; leave the machine quiet")
        done = subprocess.run([sys.executable, folder / "run.py"], capture_output=True, check=False)
        if not done.stdout:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise QplanError(
                f"timing ended with status {done.returncode} ({cause}); try one --device at a time"
            )
        (folder / "results.json").write_bytes(done.stdout)
        return read_results(folder / "results.json"), notes


def export_kit(target: Target, job: CalibrationJob, kit: Path, progress: Progress) -> list[str]:
    if job.families and len({device.host for device in job.devices}) > 1:
        raise QplanError(f"{target.source}: a kit is for one machine; name that one's devices with --device")
    if not job.families and not target.hosts:
        raise QplanError(f"--links: {target.source} has no `hosts`, and only links to hosts are timed")
    with _writing(kit):
        kit.mkdir()
        try:
            return _write_kit(target, job, kit, progress)
        except BaseException:
            shutil.rmtree(kit, ignore_errors=True)
            raise


def _write_kit(target: Target, job: CalibrationJob, folder: Path, progress: Progress) -> list[str]:
    """Returns a note on whatever is left out."""
    from qplan import templates
    from qplan.build.emit import deployment, write
    from qplan.calibration.kit import write_models
    from qplan.templates.requirements import installable

    entries, requirements, notes = (
        write_models(target, job, folder, progress) if job.families else ([], set(), [])
    )
    requirements |= {"numpy>=2.2", *deployment.FOR_HOSTS * bool(target.hosts)}
    if "nvml" in job.meter or any(device.capabilities.nvidia for device in job.devices if job.families):
        requirements.add("nvidia-ml-py>=13.620.70")
    write.copy_runtime(folder)
    (folder / "run.py").write_text(_RUN_PY, encoding="utf-8")
    text = templates.render("requirements.txt", requirements=installable(requirements))
    (folder / "requirements.txt").write_text(text, encoding="utf-8")
    write_kit(folder, {"entries": entries, "hosts": target.hosts, "settings": job.settings})
    return notes


@contextlib.contextmanager
def _writing(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QplanError(
            f"{place}: {error.strerror or error}; a kit needs a new folder with free space"
        ) from error


def _is_here(device: Device, target: Target) -> bool:
    local = not device.host or target.hosts[device.host].startswith(_LOOPBACK)
    return local and is_native(device.arch) and may_be(device, processor())
