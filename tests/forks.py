"""Runs functions in forks of one process that has imported the compiler, since that takes seconds.

That process is unlike pytest's in all that must not reach a bundle: hash seed, threads, umask and time zone.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

ENVIRONMENT = {"PYTHONHASHSEED": "4242", "OMP_NUM_THREADS": "3", "TZ": "Pacific/Chatham", "LC_ALL": "C"}


class Forks:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | ENVIRONMENT,
            umask=0o077,
        )

    def run(self, function, *arguments):
        """In the caller's folder, with its cache. Returns the result, or "killed"."""
        return self.together([(function, *arguments)])[0]

    def together(self, calls):
        jobs = [(function.__module__, function.__name__, arguments) for function, *arguments in calls]
        request = [jobs, str(Path.cwd()), os.environ["XDG_CACHE_HOME"]]
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        replies = json.loads(self._server.stdout.readline())
        for reply in replies:
            assert "result" in reply, reply["failure"]
        return [reply["result"] for reply in replies]

    def close(self):
        self._server.communicate()


def _start(module, name, arguments):
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        reply = {"result": getattr(importlib.import_module(module), name)(*arguments)}
    except BaseException:
        reply = {"failure": traceback.format_exc()}
    with os.fdopen(writer, "w") as pipe:
        json.dump(reply, pipe)
    os._exit(0)


def _finish(pid, reader):
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == -signal.SIGKILL:
        return {"result": "killed"}
    return json.loads(text) if status == 0 else {"failure": f"exit status {status}"}


def _serve():
    import gc

    import torch

    batch = {0: torch.export.Dim("batch")}
    torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(3, 2),), dynamic_shapes=(batch,))  # imports more
    gc.freeze()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        jobs, folder, os.environ["XDG_CACHE_HOME"] = json.loads(line)
        os.chdir(folder)
        children = [_start(*job) for job in jobs]
        print(json.dumps([_finish(*child) for child in children]), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
