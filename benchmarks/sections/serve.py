"""`run.py serve` at int8 beside llama.cpp's server, through the official client; and the best of eight."""

import contextlib
import itertools
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import bundles
import exports
import openai
import peers
import psutil
from models import Model
from options import Options
from race import Rates, race
from report import Result, fastest, figure, mib, ratio, spread, table
from shell import ENVIRONMENT, THREADS, BenchmarkError

from sections import Measure

_CLIENTS, _PROMPT, _NEW, _CHAT, _CAPACITY, _FLOODS = 8, 16, 96, 1000, 16, 6
# Both draw from the whole distribution at temperature 1, and leave no token out.
_SAMPLING = {"ignore_eos": True, "temperature": 1, "top_k": 0, "top_p": 1}
_LLAMA = {
    "flash": ["--flash-attn", "on"],
    "no flash": ["--flash-attn", "off", "--ubatch-size", "128"],
}
_QUESTIONS = ("Why is the sky blue?", "How does a bicycle stay upright?", "What makes bread rise?")


class _Server:
    """Stopped between its turns, so that no thread of it spins while another is timed."""

    def __init__(self, command: Sequence[object]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words, quiet = [*map(str, command), "--port", str(port)], subprocess.DEVNULL
        self.process = psutil.Popen(words, stdout=quiet, stderr=quiet, env=ENVIRONMENT)
        self._url = f"http://127.0.0.1:{port}"

    def wait(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self._url}/health"):
                self.process.send_signal(signal.SIGSTOP)
                return
            time.sleep(0.2)
        raise BenchmarkError(f"a server did not start; run it to see why: {' '.join(self.process.args)}")

    @contextlib.contextmanager
    def turn(self) -> Iterator[openai.OpenAI]:
        self.process.send_signal(signal.SIGCONT)
        # A connection of the last turn may have timed out meanwhile.
        with openai.OpenAI(base_url=f"{self._url}/v1", api_key="none", max_retries=0) as client:
            client.models.list()
            yield client
        self.process.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def _started(commands: Mapping[str, Sequence[object]]) -> Iterator[dict[str, _Server]]:
    warnings.filterwarnings("ignore", "deprecated")  # the client, of /v1/completions
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(contextlib.closing(_Server(c))) for name, c in commands.items()}
        for server in servers.values():
            server.wait()
        yield servers


def _ours(options: Options, model: Model) -> dict[str, list[object]]:
    sizes = ["--name", "model", "--slots", _CLIENTS, "--queue", _CAPACITY - _CLIENTS]
    found = bundles.decoders(options, model, "int8")
    return {bundle.name: [sys.executable, bundle.path / "run.py", "serve", *sizes] for bundle in found}


def serve(options: Options, model: Model) -> Measure:
    ours = _ours(options, model)
    llama = [peers.llama_tool(model.work, "llama-server"), "--model", exports.gguf(model, "Q8_0")]
    llama += ["--threads", THREADS]
    llama += ["--parallel", _CLIENTS, "--ctx-size", _CLIENTS * 1280, "--min-p", 0, "--offline"]
    rivals = {f"llama.cpp ({name})": [*llama, *more] for name, more in _LLAMA.items()}

    def measure() -> Iterator[Result]:
        with _started(ours | rivals) as servers:
            rates = _clients(servers, model, options.rounds)
            turns = race(servers, lambda name, index: _turns(servers[name], index), options.fewer_rounds(2))
            floods = {name: _flood(servers[name]) for name in ours}
        best = fastest({name: rates[f"{name} {_CLIENTS}"] for name in rivals}, rivals)
        rows = [
            [
                name,
                *(figure(rates, f"{name} {count}") for count in (1, _CLIENTS)),
                ratio(rates[f"{name} {_CLIENTS}"], rates[f"{name} 1"]),
                ratio(rates[f"{name} {_CLIENTS}"], rates[f"{best} {_CLIENTS}"]),
                spread([first for first, _ in turns[name]], 3),
                spread([second for _, second in turns[name]], 3),
                ratio(*zip(*turns[name], strict=True)),
            ]
            for name in servers
        ]
        header = ["", "one client, tokens/s", "eight", "eight / one (target 2.5)", f"eight / {best}"]
        header += ["first turn, s", "second turn, s", "first / second (target 5)"]
        title = (
            f"{model.label}, int8, with the clients on the same cores: {_PROMPT} prompt and {_NEW} sampled"
            f" tokens each, and the first token in a chat of {_CHAT}"
        )
        markdown = table(title, header, rows) + table(
            f"\n{_FLOODS} floods of ten times the queue's capacity",
            ["", "statuses", "resident MiB after each"],
            [[name, dict(statuses), ", ".join(resident)] for name, (statuses, resident) in floods.items()],
        )
        yield Result(f"serve-{model.label}", markdown, {"rates": rates, "turns": turns, "floods": floods})

    return measure


def best_of(options: Options, model: Model) -> Measure:
    """Answers of one length, so that only the batch and the choice are timed; and as long as they come."""
    ours = _ours(options, model)
    cases = {f"{_NEW} tokens each": {"ignore_eos": True}, f"ending by themselves, within {_NEW}": {}}

    def seconds(server: _Server, extra: Mapping[str, object]) -> Callable[[str, int], float]:
        def play(count: str, index: int) -> float:
            messages = [{"role": "user", "content": _QUESTIONS[index % len(_QUESTIONS)]}]
            request = {"max_tokens": _NEW, "temperature": 0.7, "seed": index, "messages": messages}
            with server.turn() as client:
                start = time.perf_counter()
                client.chat.completions.create(
                    model="model", extra_body={"best_of": int(count), **extra}, **request
                )
                return time.perf_counter() - start

        return play

    def measure() -> Iterator[Result]:
        with _started({name: [*command, "--no-prefix-reuse"] for name, command in ours.items()}) as servers:
            times = {
                f"{name}, {case}": race(["1", "8"], seconds(server, extra), options.rounds)
                for (name, server), (case, extra) in itertools.product(servers.items(), cases.items())
            }
        rows = [
            [name, f"{statistics.median(t['1']):.2f}", ratio(t["8"], t["1"])] for name, t in times.items()
        ]
        header = ["", "one sample, s", "best of 8 / one sample (target at most 3.5)"]
        yield Result(f"best-of-{model.label}", table(f"{model.label}, int8", header, rows), times)

    return measure


def _clients(servers: Mapping[str, _Server], model: Model, rounds: int) -> Rates:
    """Sampled, since a greedy answer to random ids repeats itself, and a lone one would then speculate."""

    def rate(name: str, index: int) -> float:
        server, _, count = name.rpartition(" ")

        def ask(number: int) -> int:
            prompt = model.prompt(_PROMPT, (index, count, number))
            request = {"prompt": prompt, "max_tokens": _NEW, "seed": 100 * index + number}
            return client.completions.create(
                model="model", extra_body=_SAMPLING, **request
            ).usage.completion_tokens

        with servers[server].turn() as client, ThreadPoolExecutor(int(count)) as pool:
            start = time.perf_counter()
            return sum(pool.map(ask, range(int(count)))) / (time.perf_counter() - start)

    return race([f"{name} {count}" for name in servers for count in (1, _CLIENTS)], rate, rounds)


def _turns(server: _Server, index: int) -> tuple[float, float]:
    """The seconds to the first token of each."""

    def first_token_s(content: str) -> float:
        messages.append({"role": "user", "content": content})
        start = time.perf_counter()
        reply = client.chat.completions.create(model="model", messages=messages, max_tokens=1, temperature=0)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return time.perf_counter() - start

    messages: list[dict[str, str]] = []
    with server.turn() as client:
        story = f"{index}." + " The river runs north." * (_CHAT // 5)
        return first_token_s(story), first_token_s("Which way does it run?")


def _flood(server: _Server) -> tuple[Counter[int], list[str]]:
    def ask(number: int) -> int:
        try:
            client.completions.create(model="model", prompt=f"Count from {number}:", max_tokens=8)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    statuses, resident = Counter[int](), []
    with server.turn() as client, ThreadPoolExecutor(10 * _CAPACITY) as pool:
        for _ in range(_FLOODS):
            statuses.update(pool.map(ask, range(10 * _CAPACITY)))
            resident.append(mib(server.process.memory_info().rss))
    return statuses, resident
