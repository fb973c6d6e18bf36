"""`backend: auto` on this machine: a trial of each engine, the choice among them, and the lock file."""

from qplan.auto.selection import Selection

__all__ = ["Selection"]
