"""Checks the known answer by itself, the first time that a bundle runs on a machine."""

from typing import TYPE_CHECKING

from ..errors import StageError, WrongResultError
from ..executor.base import Executor
from .hardware import fingerprint

if TYPE_CHECKING:
    from ..bundle import Bundle

KNOWN_ANSWER = "check.npz"


def check_once(bundle: "Bundle", pipeline: Executor) -> None:
    """Of every plan whose workers are up. Other hardware, engines or workers make it a first time again."""
    manifest, memo = bundle.manifest, bundle.files.memo
    if KNOWN_ANSWER not in manifest.files:  # it is still being built, or only serves to time an engine
        return
    machine, plans = fingerprint(manifest.stages), iter([("", pipeline)])
    if manifest.deployment:
        from ..supervision.start import each_plan, workers_of

        machine, plans = " ".join([machine, *workers_of(pipeline)]), each_plan(pipeline, only_up=True)
    if machine in memo.machines:
        return
    from ..check import check_plan  # later starts are quicker without

    passed = True
    for name, plan in plans:
        try:
            list(check_plan(bundle, plan))
            if manifest.decoder:
                plan.free(0)
        except WrongResultError as error:
            raise WrongResultError(f"on this hardware, {f'in {name}, ' * bool(name)}{error}") from None
        except StageError:
            if not manifest.deployment:
                raise
            passed = False  # a standby plan may answer, and the next start tries again
    if passed:
        memo.machines.append(machine)
        memo.save()
