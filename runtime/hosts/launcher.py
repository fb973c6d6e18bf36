"""Runs `run.py launch` beside a runner. Ray prints to standard output, so it gets a process of its own."""

import logging
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from ..errors import BundleError
from ..format.manifest import Deployment
from ..links import Links
from . import keys

READY = "the workers are serving"
_log = logging.getLogger("qplan")


class Launcher:
    """`links` reach its workers. They end when it closes, or when this process does."""

    def __init__(self, folder: Path, deployment: Deployment, links: Links) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="qplan-keys-")
        self.links = replace(links, keys=links.keys or Path(self._scratch.name))
        if not links.keys:
            keys.generate(Path(self._scratch.name), deployment.hosts, folder)
        options = [f"--ray={links.ray}", f"--keys={self.links.keys}", f"--replicas={links.replicas}"]
        self._process = subprocess.Popen(
            [sys.executable, str(folder.resolve() / "run.py"), "launch", "--until-eof", *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the runner, which closes this in its turn
        )
        problem = "Ray ended without a word"
        for line in map(str.strip, self._process.stdout or ()):
            if line == READY:
                threading.Thread(target=self._relay_output, daemon=True).start()
                return
            problem = problem if problem.startswith("error: ") or not line else line
        self.close()
        raise BundleError(problem.removeprefix("error: "))

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()
        self._scratch.cleanup()

    def _relay_output(self) -> None:
        for line in self._process.stdout or ():
            _log.info("Ray: %.300s", line.strip())
