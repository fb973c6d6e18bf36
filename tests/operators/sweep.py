"""Chooses the samples that are due, and runs them in forks of this process, so that a crash costs little."""

import bisect
import functools
import gc
import itertools
import multiprocessing
import signal
import warnings
from collections import defaultdict

from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from operators import table
from operators.batch import IN_ONE_MODEL, Verdict, verdicts_on
from operators.database import calls_of, is_ordinary
from operators.results import FAULTS, source

_SECONDS = 600  # of CPU time, for one model
_ROUNDS = (6, 16, 48)  # every operator has had so many samples before any gets more


def due(records, most, again):
    """Batches of the samples that have no verdict worth keeping, among the first `most` of each operator."""
    calls = {
        call: _group(call, rank)
        for record in records
        for rank, call in enumerate(calls_of(record.name, record.dtype)[:most])
        if not _is_kept(record.verdicts.get(call), again)
    }
    groups = defaultdict(list)
    for call in sorted(calls, key=lambda call: calls[call][0]):
        groups[calls[call]].append(call)
    batches = []
    for (*_, alone), group in groups.items():
        size = len(group) if alone else 4 * IN_ONE_MODEL
        batches += [group[start : start + size] for start in range(0, len(group), size)]
    return batches


def _is_kept(verdict, again):
    if verdict is None or verdict["outcome"] in FAULTS or again == "all":
        return False
    return again == "failed" or verdict["source"] == source()


def _group(call, rank):
    """An operator stays alone if it may well stop a trace, or has so many samples that graphs repeat."""
    alone = table.lists(call.name) or not is_ordinary(call.name) or rank >= _ROUNDS[-1]
    return bisect.bisect(_ROUNDS, rank), call.dtype, call.name if alone else None


def run(batches, backends, results, jobs):
    """The samples of a batch whose process died are tried again, one by one."""
    source()  # before a file can change
    gc.freeze()  # or a collection would copy every page into each fork
    suspects = [[call] for batch in _in_forks(batches, backends, results, jobs) for call in batch]
    for (call,) in _in_forks(suspects, backends, results, jobs):
        results.add({(call, each): Verdict("failed", "a back end crashed or hung") for each in backends})


def _in_forks(batches, backends, results, jobs):
    """Returns those that were begun and not finished."""
    context = multiprocessing.get_context("fork")
    taken, finished, workers = context.Value("i", 0), context.Array("b", len(batches)), []

    def work():
        _prepare()
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(batches):
                return
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            for verdicts in verdicts_on(batches[index], backends):
                results.add(verdicts)
                signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            finished[index] = True

    while workers or taken.value < len(batches):
        while len(workers) < jobs and taken.value < len(batches):
            workers.append(context.Process(target=work))
            workers[-1].start()
        workers[0].join(1)
        workers = [worker for worker in workers if worker.is_alive()]
    return list(itertools.compress(batches, (not done for done in finished)))


def _prepare():
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000)
    # Each export would build the same tables of PyTorch's operators again.
    utils._collect_all_valid_cia_ops_for_namespace = functools.cache(
        utils._collect_all_valid_cia_ops_for_namespace
    )
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
