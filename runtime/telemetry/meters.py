"""Energy as this machine's hardware measures it."""

import re
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from .hwmon import hwmon_file, jetson
from .nvml import Gpu, index_in_nvml
from .rapl import rapl
from .sources import Counter, Integral, Source, Stepped
from .sysfs import SYSFS, SensorError

_NVML_STEP_S = 0.1  # its counter moves every 20 to 100 ms


class Meter:
    """Counts all that its sources draw: idle power and other programs too.

    A thread reads it often enough to see every wrap and follow the power, until it is dropped.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self.name = " + ".join(source.name for source in sources)
        # Readings of power come only now and then, so they cannot tell what a few milliseconds took.
        self.lags = not all(isinstance(source, Counter) for source in sources)
        self._sources, self._lock, self._fault = sources, threading.Lock(), ""
        dropped, period_s = threading.Event(), min(source.period_s for source in sources)
        weakref.finalize(self, dropped.set)
        threading.Thread(target=_poll, args=(weakref.ref(self), dropped, period_s), daemon=True).start()

    def joules(self) -> float:
        """Since it was opened. After one failed reading the total is unknown, so every later call raises."""
        with self._lock:
            if self._fault:
                raise SensorError(self._fault)
            try:
                return sum(source.joules() for source in self._sources)
            except SensorError as error:
                self._fault = str(error)
                raise


def open_meter(spec: str, root: Path = SYSFS) -> Meter:
    """`spec` is `rapl`, `jetson`, `nvml:N` or a hwmon file, or several with commas between them to add up."""
    parts = dict.fromkeys(part.strip() for part in spec.split(","))
    return Meter([source for part in parts for source in _sources(part, root)])


def find_meter(gpus: Sequence[int] = (), root: Path = SYSFS, processor: bool = True) -> Meter:
    """One for these GPUs, by CUDA's numbers, and the `processor`, which counts anyway if there are none.

    A `SensorError` says why there is no such meter.
    """
    try:
        return open_meter("jetson", root)  # its GPU is on the module's rails
    except SensorError:
        if (processor or not gpus) and not (root / "class/powercap/intel-rapl:0").exists():
            lack = "this machine has no RAPL counters and no readable Jetson monitor"
            raise SensorError(lack + "; --meter nvml:N would read a GPU alone" * bool(gpus)) from None
    parts = ["rapl"] * (processor or not gpus) + [f"nvml:{index_in_nvml(index)}" for index in gpus]
    return open_meter(",".join(parts), root)


def _sources(spec: str, root: Path) -> list[Source]:
    if match := re.fullmatch(r"nvml:([0-9]{1,4})", spec):
        gpu = Gpu(int(match[1]))
        try:
            counter = Counter(gpu.name, gpu.joules)
        except SensorError:  # older than Volta
            return [Integral(f"{gpu.name} (power readings)", gpu.watts)]
        try:
            return [Stepped(counter, Integral(gpu.name, gpu.watts), _NVML_STEP_S)]
        except SensorError:  # it has no readings of power
            return [counter]
    return rapl(root) if spec == "rapl" else jetson(root) if spec == "jetson" else hwmon_file(Path(spec))


def _poll(meter: "weakref.ref[Meter]", dropped: threading.Event, period_s: float) -> None:
    while not dropped.wait(period_s) and (alive := meter()):
        try:
            alive.joules()
        except SensorError:  # its owner's next reading raises it
            return
        del alive
