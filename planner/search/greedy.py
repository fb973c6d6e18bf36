"""The baseline that QEIL v2 improves on: QEIL v1's greedy assignment, with fixed efficiency factors."""

from collections.abc import Mapping

from qplan.data.backend import Kind
from qplan.planner.placement import joined
from qplan.planner.search.archive import Archive
from qplan.planner.search.space import Space

_EFFICIENCY: Mapping[Kind, float] = {"npu": 0.3, "gpu": 0.5, "igpu": 0.7, "cpu": 1.0}  # published
_THROTTLE = 0.85  # of max_temperature; published


def greedy(space: Space, archive: Archive) -> None:
    """Gives each layer in turn to the cheapest device that has room, by TDP × factor × time.

    A throttled device takes only what no other can. The rule knows nothing of phases, links or limits.
    """
    predictor = archive.predictor
    tables = list(zip(predictor.workflow.tables(), predictor.runs, strict=False))

    def cost(name: str) -> tuple[bool, float]:
        device = predictor.target.devices[name]
        seconds = sum(runs * table.work[name].seconds.item(-1) for table, runs in tables)
        throttled = device.temperature_c >= _THROTTLE * device.max_temperature_c
        return throttled, device.tdp_w * _EFFICIENCY[device.kind] * seconds

    order = tuple((name, None) for name in sorted(space.devices, key=cost))
    archive.visit(joined(*(space.packed(pin, least=1) if pin else space.packed(order) for pin in space.pins)))
