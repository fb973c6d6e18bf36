"""Plans, splits and compiles PyTorch models for edge devices."""

import os

__version__ = "0.1.0"

# The engines report usage by default, and read these when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
