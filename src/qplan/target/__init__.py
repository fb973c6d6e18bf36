"""From a target file, or this machine, to a `Target`."""

from qplan.target.load import load_target
from qplan.target.probe import probe_yaml

__all__ = ["load_target", "probe_yaml"]
