"""Declares the engines on OpenVINO."""

import platform

from ..format.manifest import StageEntry
from .spec import EngineSpec, Opener


def _engine_for(stage: StageEntry) -> Opener:
    # A file that was built for x86 also runs on Arm, where paging it would need SVE.
    if stage.options.get("engine") == "paged" and platform.machine().lower() in ("x86_64", "amd64"):
        from .openvino_paged import PagedEngine

        return PagedEngine
    from .openvino_ir import OpenVinoEngine

    return OpenVinoEngine


SPEC = EngineSpec(module="openvino", cpu="CPU", engine_for=_engine_for)
