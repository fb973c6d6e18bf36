"""Worker processes for a bundle, on loopback or each in a network namespace of its own."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

CPU = {"kind": "cpu", "threads": 1, "peak_flops": "80 GFLOP/s", "bandwidth": "15 GB/s", "memory": "4 GiB"}
_CLONE_NEWNET = 0x40000000
# Each leaves room for its direct links' port, and for both of a second replica.
_PORTS = (port for port in itertools.count(10_000 + os.getpid() % 100 * 200) if port % 200 < 50)


def loopback(*names):
    """Below the range of outgoing ports, which could take one while its worker is down."""
    return {name: f"127.0.0.1:{next(filter(_is_free, _PORTS))}" for name in names}


def _is_free(port):
    try:
        for each in range(port, port + 200, 50):
            socket.create_server(("127.0.0.1", each)).close()
    except OSError:
        return False
    return True


def write_target(path, hosts, devices, **rest):
    data = {
        "devices": {name: {k: v for k, v in (CPU | own).items() if v} for name, own in devices.items()},
        **rest,
    }
    if hosts:
        data["hosts"] = {name: {"address": address} for name, address in hosts.items()}
    path.write_text(json.dumps(data))
    return path


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def serving(worker):
    """In a thread of this process, where a test can reach into it."""
    thread = threading.Thread(target=worker.serve, args=(1, None))
    thread.start()
    try:
        yield
    finally:
        worker.stop()
        thread.join()


class Fleet(contextlib.AbstractContextManager):
    """`command` gives the start of a host's command line, up to `run.py`. `parts` is a folder from `pack`."""

    def __init__(self, bundle, *options, command=None, parts=None):
        self._command = command or (
            lambda host: [sys.executable, (parts / f"host-{host}" if parts else bundle) / "run.py"]
        )
        self._options, self._logs, self.workers = options, tempfile.TemporaryDirectory(), {}
        self.hosts = list(json.loads((bundle / "manifest.json").read_text())["deployment"]["hosts"])

    def __enter__(self):
        self.mend()
        return self

    def __exit__(self, *_):
        for host in self.workers:
            self.kill(host)
        self._logs.cleanup()

    def start(self, host):
        words = [*self._command(host), "worker", "--host", host, *self._options]
        with Path(self._logs.name, host).open("w") as log:
            self.workers[host] = subprocess.Popen([str(word) for word in words], stderr=log)

    def mend(self):
        """Thaws or restarts each worker that needs it, and waits until all serve."""
        for host in self.hosts:
            if host not in self.workers or self.workers[host].poll() is not None:
                self.start(host)
            self.signal(host, signal.SIGCONT)
        for host, worker in self.workers.items():
            until(lambda: " serves " in self.log(host) or worker.poll() is not None)  # noqa: B023
            assert worker.poll() is None, self.log(host)

    def log(self, host):
        return Path(self._logs.name, host).read_text()

    def signal(self, host, number):
        self.workers[host].send_signal(number)

    def kill(self, host):
        self.workers[host].kill()
        self.workers[host].wait()


class Lab(contextlib.AbstractContextManager):
    """A namespace for each name, joined by a bridge in one more. Nothing in it can reach anything else."""

    def __init__(self, *names):
        self._prefix = f"qplan-{secrets.token_hex(3)}-"
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        self._scratch = tempfile.TemporaryDirectory()

    @staticmethod
    def possible():
        return bool(shutil.which("ip")) and not subprocess.run(["unshare", "-n", "true"]).returncode

    def __enter__(self):
        for name in ("switch", *self.addresses):
            subprocess.run(["ip", "netns", "add", self._prefix + name], check=True)
        self._ip("switch", "link add lan type bridge", "link set lan up")
        for number, (name, address) in enumerate(self.addresses.items()):
            pair = f"link add port{number} type veth peer name eth0 netns {self._prefix}{name}"
            self._ip("switch", pair, f"link set port{number} master lan up")
            self._ip(name, f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        return self

    def __exit__(self, *_):
        for name in ("switch", *self.addresses):
            for process in self.processes(name):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            subprocess.run(["ip", "netns", "delete", self._prefix + name], check=True)
        self._scratch.cleanup()

    def on(self, name):
        """The start of a command that runs there."""
        return ["ip", "netns", "exec", self._prefix + name]

    def processes(self, name, pattern=""):
        """The others in that namespace whose command line matches."""
        pids, found = subprocess.check_output(["ip", "netns", "pids", self._prefix + name]).split(), []
        for pid in set(map(int, pids)) - {os.getpid()}:
            with contextlib.suppress(psutil.Error):
                if re.search(pattern, " ".join((process := psutil.Process(pid)).cmdline())):
                    found.append(process)
        return found

    @contextlib.contextmanager
    def inside(self, name):
        """This thread, and those that it starts meanwhile."""
        libc = ctypes.CDLL(None)
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path("/run/netns", self._prefix + name).open() as there,
        ):
            assert not libc.setns(there.fileno(), _CLONE_NEWNET)
            try:
                yield
            finally:
                libc.setns(own.fileno(), _CLONE_NEWNET)

    def lose(self, name, percent, source=None):
        """Drops this share of the packets that reach or leave a host, or of those from one other."""
        match = f"ip saddr {self.addresses[source]}" if source else ""
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} {chance} drop; }};"
            for hook in ("input", "output")
        )
        rules = "flush ruleset\n" + (f"table ip faults {{ {chains} }}\n" if percent else "")
        subprocess.run([*self.on(name), "nft", "-f", "-"], input=rules.encode(), check=True)

    def delay(self, name, milliseconds):
        """Both ways on this host's cable, through VDE, which needs no netem in the kernel."""
        n, folder = list(self.addresses).index(name), Path(self._scratch.name, name)
        self._ip(
            "switch",
            f"link add near{n} type bridge",
            f"link set port{n} master near{n}",
            f"link set near{n} up",
        )
        for tap, bridge in ((f"a{n}", f"near{n}"), (f"b{n}", "lan")):
            self._ip("switch", f"tuntap add {tap} mode tap", f"link set {tap} master {bridge} up")
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        hub = ["vde_switch", "--daemon", "--hub", "--tap", f"a{n}", "--sock", folder]
        subprocess.run([*self.on("switch"), *hub], check=True, **quiet)
        wire = f"sleep infinity | wirefilter -v {folder}:tap://b{n} -d {milliseconds}"
        subprocess.run([*self.on("switch"), "setsid", "-f", "sh", "-c", wire], check=True, **quiet)

    def _ip(self, name, *commands):
        script = "\n".join(commands).encode()
        subprocess.run(["ip", "-n", self._prefix + name, "-batch", "-"], input=script, check=True)
