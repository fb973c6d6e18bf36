"""The Ray actor on each host. Ray sends it there by value, so it imports nothing of the runtime."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_RESTART_S = 0.5


class Keeper:
    """Unpacks the host's part, and keeps a worker running for each replica. They die when it does."""

    def __init__(
        self, host: str, port: str, files: dict[str, list[Any]], secrets: dict[str, bytes], replicas: int
    ) -> None:
        import ray

        # By port, which two workers cannot share. Written afresh, so that a damaged file does not stay.
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qplan/parts", host, port)
        self._part, self._keys, self._host = home / "part", home / "keys", host
        shutil.rmtree(home, ignore_errors=True)
        for name, blocks in files.items():
            (path := self._part / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(ray.get(block) for block in blocks)
        self._keys.mkdir(0o700)
        for name, content in secrets.items():
            (self._keys / name).write_bytes(content)
        self._started, self._problem = threading.Semaphore(0), ""
        self._replicas = replicas
        for replica in range(replicas):
            threading.Thread(target=self._keep, args=(replica,), daemon=True).start()

    def problem(self) -> str:
        """Waits until each worker serves or has failed. Returns a failure's message, if there is one."""
        for _ in range(self._replicas):
            self._started.acquire()
        return self._problem

    def _keep(self, replica: int) -> None:
        command = [sys.executable, str(self._part / "run.py"), "worker", "--host", self._host]
        command += ["--keys", str(self._keys), "--replica", str(replica)]
        prctl, first = ctypes.CDLL(None).prctl, True
        while True:
            with subprocess.Popen(
                command,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            ) as worker:
                line = "its worker ended without a word"
                for line in worker.stderr or ():
                    print(line, end="", file=sys.stderr)  # into Ray's log
                    if first and " serves " in line:
                        first = False
                        self._started.release()
            if first:
                self._problem = line.strip().removeprefix("error: ")
                self._started.release()
                return
            time.sleep(_RESTART_S)
