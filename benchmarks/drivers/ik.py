"""ik_llama.cpp, through its `llama-bench`. Each round is a new process, which reads the prompt again."""

import json
import subprocess
from collections.abc import Sequence


class Ik:
    def __init__(self, program: str, path: str, threads: int, flags: Sequence[str]) -> None:
        self._command = [program, "-m", path, "-t", str(threads), "-r", "1", "-o", "json", *flags]

    def start(self, prompt: list[int], count: int, limit: int) -> dict[str, float]:
        """Times the prefill if no token is to follow the first."""
        self._length = len(prompt)
        return {"prefill": self._rate("-p", str(len(prompt)), "-n", "0")} if limit == 1 else {}

    def resume(self, count: int) -> float:
        # The prompt warms it up.
        return self._rate("-p", "0", "-n", "0", "-w", "0", "-gp", f"{self._length},{count}")

    def _rate(self, *test: str) -> float:
        printed = subprocess.run(
            [*self._command, *test], stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        return json.loads(printed[printed.index("[\n") :])[0]["avg_ts"]
