"""Numbers in, plans out: a model's profile and a target become a checked placement of layers."""

from qplan.planner.choose import choose_plan

__all__ = ["choose_plan"]
