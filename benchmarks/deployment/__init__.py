"""Workers, failover and heat. Run each from the project's root: `python -m benchmarks.deployment.NAME`."""

import sys
from pathlib import Path

# They share the tests' fleets and faults, and the other benchmarks' peers.
sys.path += [str(Path(__file__).resolve().parents[2] / name) for name in ("tests", "benchmarks")]
