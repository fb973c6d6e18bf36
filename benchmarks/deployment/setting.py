"""What these benchmarks share: their options, and bundles that are compiled once."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fleet import write_target

from qplan.runtime import Bundle

GREEDY = {"ignore_eos": True, "speculation": False}


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    made.add_argument("--weights", default="fp32")
    made.add_argument("--backend", default="tvm")
    made.add_argument("--threads", type=int, help="of each device; default: every core")
    made.add_argument("--rounds", type=int, default=rounds)
    made.add_argument("--work", type=Path, default=Path("benchmarks/work"), help="keeps the bundles")
    made.add_argument("--prepare", action="store_true", help="only compile")
    return made


def options(description: str | None, rounds: int, **flags: str) -> argparse.Namespace:
    """`flags` are a benchmark's own, each with its help."""
    made = parser(description, rounds)
    for name, text in flags.items():
        made.add_argument(f"--{name}", action="store_true", help=text)
    return made.parse_args()


def compiled(
    given: argparse.Namespace, name: str, hosts: dict[str, str], joint: str = ",", **rest: Any
) -> Path:
    """With a device on each host, in their order, or with one in the runner. "+" joins them as a group."""
    home = given.work.resolve() / f"deployment/{Path(given.model).name}-{given.backend}-{given.weights}"
    name += f"-{given.threads}-threads" if given.threads else ""
    if not (folder := home / name).exists():
        home.mkdir(parents=True, exist_ok=True)
        devices = {
            h or "cpu": {"host": h, "backend": given.backend, "threads": given.threads}
            for h in hosts or [None]
        }
        target = write_target(home / f"{name}.yaml", hosts, devices, **rest)
        pins = ["--split", joint.join(devices), "--weights", given.weights]
        command = [sys.executable, "-m", "qplan", "compile", given.model, "--target", target, *pins]
        subprocess.run([*command, "-o", folder], check=True, stdout=subprocess.DEVNULL)
    return folder


def keys_for(folder: Path) -> Path:
    keys = folder.with_name(f"{folder.name}-keys")
    subprocess.run([sys.executable, folder / "run.py", "keygen", keys], check=True, stdout=subprocess.DEVNULL)
    return keys


def predicted(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "manifest.json").read_text())["prediction"]


def prompt(model: Bundle, tokens: int) -> list[int]:
    return [(7919 * place) % model.decoder.vocabulary for place in range(1, tokens + 1)]


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"
