"""llama.cpp's RPC servers, placed as qplan's workers are. Their links have no keys, since it offers none."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import peers
import psutil
from benchmarks.deployment import pinned
from fleet import Lab, until
from models import Model
from race import EngineVariant, Worker
from shell import HERE, run

_CONTEXT, _TOOLS = 2048, HERE / "jobs/llama_tools.py"


@dataclass(frozen=True)
class Client:
    model: Model
    worker: Worker
    processes: Mapping[int, str]  # each one's host
    cores: dict[str, int]

    def prefill(self, tokens: int) -> float:
        return self.worker.call("start", self.model.prompt(tokens, 0), 1, 1)["prefill"]

    def begin(self, prompt_tokens: int, most_tokens: int) -> None:
        self.worker.call("start", self.model.prompt(prompt_tokens, 0), 1, _CONTEXT)

    def decode(self, tokens: int) -> float:
        return self.worker.call("resume", tokens + 2)  # its driver leaves two untimed

    def swap(self) -> None:
        pinned.swap_cores(self.cores, self.processes)


def prepared(model: Model) -> Path:
    """The model at Q4_0. An importance matrix would not change its speed."""

    def make(path: Path) -> None:
        half, source = path.with_suffix(".f16"), peers.llama_source(model.work) / "vendor/llama.cpp"
        converter = [peers.python(model.work), source / "convert_hf_to_gguf.py"]
        run(*converter, model.source, "--outtype", "f16", "--outfile", half)
        run(*peers.llama_launcher(model.work), _TOOLS, "quantise", half, path)
        half.unlink()

    return model.made("Q4_0-plain.gguf", make)


@contextlib.contextmanager
def on_servers(model: Model, hosts: Sequence[str], split: str, delay_ms: float) -> Iterator[Client]:
    """`split` is its mode, LAYER or TENSOR. The client shares the first host and its core."""
    weights, python, processes = prepared(model), peers.llama_launcher(model.work), {}
    with Lab(*pinned.NAMES) as lab, contextlib.ExitStack() as stack:
        if delay_ms:
            lab.delay(pinned.NAMES[1], delay_ms)
        for host in hosts:
            words = [*pinned.on(lab, host), *python, _TOOLS, "serve", pinned.HOSTS[host]]
            server = subprocess.Popen(
                [*map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            sockets = [*lab.on(host), "ss", "--listening", "--tcp", "--no-header"]
            until(lambda: run(*sockets))  # noqa: B023
            processes[server.pid] = host
        settings = {"path": weights, "threads": 1, "context": _CONTEXT, "flash": True, "split": split}
        settings["servers"] = [pinned.HOSTS[host] for host in hosts]
        launcher = [*pinned.on(lab, pinned.NAMES[0]), *python]
        others = set(psutil.Process().children())
        worker = Worker(EngineVariant("llama.cpp", launcher, "llama.Llama", settings))
        stack.callback(worker.close)
        worker.reply()
        processes |= {each.pid: pinned.NAMES[0] for each in set(psutil.Process().children()) - others}
        yield Client(model, worker, processes, pinned.first_cores())
