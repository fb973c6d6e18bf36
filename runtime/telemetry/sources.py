"""What a meter adds up: counters of energy, readings of power, or the two together."""

import time
from collections.abc import Callable

from .sysfs import SensorError

Reading = Callable[[], float]


class Counter:
    """Joules since it was made, from a count that starts again at 0 after `range_j`."""

    period_s = 10.0  # the smallest RAPL range, 65 kJ, lasts over a minute at a kilowatt

    def __init__(self, name: str, read_j: Reading, range_j: float | None = None) -> None:
        self.name, self._read, self._range_j = name, read_j, range_j
        self._last_j, self._total_j = read_j(), 0.0

    def joules(self) -> float:
        now_j = self._read()
        step_j, self._last_j = now_j - self._last_j, now_j
        if step_j < 0:
            # A wrap within one period leaves a short step. A reset, as after a suspend, need not.
            if self._range_j is None or not 0 <= step_j + self._range_j <= self._range_j / 2:
                raise SensorError(f"{self.name}: its count of energy was reset; measure again")
            step_j += self._range_j
        self._total_j += step_j
        return self._total_j


class Integral:
    """Joules since it was made, by the trapezium rule over readings of power."""

    period_s = 0.1

    def __init__(self, name: str, read_w: Reading, clock: Reading = time.monotonic) -> None:
        self.name, self._read, self._clock = name, read_w, clock
        self.last_w, self.last_s, self._total_j = read_w(), clock(), 0.0

    def joules(self) -> float:
        now_w, now_s = self._read(), self._clock()
        if now_w < 0:
            raise SensorError(f"{self.name}: it reads {now_w:g} W, so it is no load; name another meter")
        self._total_j += (self.last_w + now_w) / 2 * (now_s - self.last_s)
        self.last_w, self.last_s = now_w, now_s
        return self._total_j


class Stepped:
    """Joules since it was made, from a counter that moves only every `step_s`.

    Alone, that would give a short request nothing or a whole step. So the power is integrated, and the
    counter holds the total to within one step of its own. It takes milliseconds to read, as long as a token
    may, so it is read only every few steps.
    """

    period_s = 0.05  # within a step, only the readings of power follow a burst
    _STEPS_APART = 2

    def __init__(self, counter: Counter, power: Integral, step_s: float) -> None:
        self.name, self._counter, self._power, self._step_s = counter.name, counter, power, step_s
        self._counted_j = self._integrated_j = self._owed_j = self._total_j = 0.0
        self._counted_s = power.last_s

    def joules(self) -> float:
        counted_j, integrated_j = self._counted_j, self._power.joules()
        if self._power.last_s - self._counted_s >= self._STEPS_APART * self._step_s:
            counted_j, self._counted_s = self._counter.joules(), self._power.last_s
        added_j, slack_j = integrated_j - self._integrated_j, self._power.last_w * self._step_s
        if counted_j > self._counted_j:
            gap_j = counted_j - self._total_j - added_j
            self._owed_j = gap_j - max(-slack_j, min(slack_j, gap_j))
        # An excess is taken back by degrees, so that no later request comes out free.
        paid_j = max(self._owed_j, min(added_j, slack_j) / 2 - added_j)
        self._counted_j, self._integrated_j = counted_j, integrated_j
        self._owed_j -= paid_j
        self._total_j += added_j + paid_j
        return self._total_j


Source = Counter | Integral | Stepped
