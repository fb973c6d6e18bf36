"""Parts, their installer, and hosts that share nothing but a network."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest
from fleet import Fleet, Lab, loopback, until, write_target
from harness import compile_to, refusal, run_py
from hosted import rehomed

from qplan.runtime import BundleError
from qplan.runtime.format.manifest import File
from qplan.runtime.hosts import ray_cluster


def install(part, prefix, *options):
    command = [
        sys.executable,
        "-S" * ("--this-python" not in options),
        part / "install.py",
        "--prefix",
        prefix,
    ]
    return subprocess.run([*filter(None, command), *options], capture_output=True, text=True)


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parts(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    assert run_py(pair, "pack", folder).returncode == 0
    return folder


def test_each_part_holds_only_what_its_machine_needs(parts):
    runner, left, right = (parts / name for name in ("runner", "host-left", "host-right"))
    assert not any(name.startswith(("hosts/", "stages/")) for name in files(runner))
    assert {name.split("/")[1] for name in files(left) if name.startswith("hosts/")} == {"left"}
    needs = [(part / "requirements.txt").read_text() for part in (runner, left, right)]
    assert [
        ("pyzmq" in text, "onnxruntime" in text, "tvm" in text, "tokenizers" in text) for text in needs
    ] == [
        (True, False, False, True),
        (True, True, False, False),
        (True, False, False, False),  # TVM's library needs no engine
    ]
    assert "holds only the part 'host-left'" in refusal(run_py(left, "generate", "--ids", "3"))


def test_pack_leaves_other_folders_alone(pair, tmp_path):
    (tmp_path / "runner").mkdir()
    assert "left alone" in refusal(run_py(pair, "pack", tmp_path))
    assert "aarch64 or x86_64" in refusal(
        run_py(pair, "pack", tmp_path, "--wheels", "--platform", "left=z80")
    )


def test_a_missing_ray_cluster_is_refused_at_once(pair):
    nowhere = loopback("head")["head"]
    assert "ray start --head" in refusal(run_py(pair, "generate", "--ids", "3", "--ray", nowhere))


def test_ray_takes_another_patch_release_of_python_and_names_another_minor_one(monkeypatch):
    """Ray's own check, with no cluster behind it."""
    import ray
    from ray._private.utils import check_version_info

    def cluster_on(python):
        cluster = {"ray_version": ray.__version__, "python_version": python}
        monkeypatch.setattr(ray, "init", lambda *_, **__: check_version_info(cluster, "this node"))
        return ray_cluster._connected("auto")

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with cluster_on(f"3.{sys.version_info.minor}.999") as connected:
        assert connected is ray
    with pytest.raises(BundleError, match=r"Python: 3\.9\.1.*same minor release"), cluster_on("3.9.1"):
        pass


def test_an_install_is_atomic_and_can_be_rolled_back(parts, tmp_path):
    first, home = parts / "host-left", tmp_path / "opt/host-left"
    assert "no earlier release" in refusal(install(first, home.parent, "--rollback"))
    assert install(first, home.parent, "--this-python").returncode == 0
    assert (
        f"ExecStart={home}/current/venv/bin/python "
        in (home / "current/systemd/qplan-left.service").read_text()
    )
    earlier = (home / "current").resolve()

    second = shutil.copytree(first, tmp_path / "second")
    listing = json.loads((second / "part.json").read_text())
    (second / "NEWS").write_text("new")
    listing["files"]["NEWS"] = vars(File.of(second / "NEWS"))
    (second / "part.json").write_text(json.dumps(listing))
    (second / "NEWS").write_text("damaged")
    assert "SHA-256" in refusal(install(second, home.parent, "--this-python"))
    assert [(home / "current").resolve()] == list((home / "releases").iterdir()) == [earlier]

    (second / "NEWS").write_text("new")
    assert install(second, home.parent, "--this-python").returncode == 0
    assert (home / "current/NEWS").exists()
    assert install(home / "current", home.parent, "--rollback").returncode == 0
    assert (home / "current").resolve() == earlier
    assert "systemd unit" in refusal(install(first, tmp_path / "a b", "--this-python"))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd")
def test_systemd_finds_nothing_wrong_with_an_installed_unit(parts, tmp_path):
    assert install(parts / "host-right", tmp_path, "--this-python").returncode == 0
    unit = tmp_path / "host-right/current/systemd/qplan-right.service"
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It only warns of a key that it does not know, and it also reports on the machine's own units.
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr


@pytest.mark.skipif(not Lab.possible(), reason="it needs root and iproute2")
class TestInNamespaces:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls):
        with Lab("head", "board") as lab:
            yield lab

    @pytest.fixture(scope="class")
    @classmethod
    def bundle(cls, lab, decoder_folder, tmp_path_factory):
        home = tmp_path_factory.mktemp("lab")
        hosts = {name: f"{address}:7101" for name, address in lab.addresses.items()}
        devices = {name: {"host": name, "backend": "onnx"} for name in hosts}
        target = write_target(home / "edge.yaml", hosts, devices, survive_failures=1)
        return compile_to(home / "bundle", decoder_folder("llama"), "head,board", target=target)

    def test_installed_parts_answer_over_keyed_links(self, lab, bundle, alone, tmp_path):
        assert run_py(bundle, "pack", tmp_path / "parts").returncode == 0
        keys = tmp_path / "keys"
        assert run_py(bundle, "keygen", keys).returncode == 0
        for part in (tmp_path / "parts").iterdir():
            assert install(part, tmp_path / "opt", "--this-python").returncode == 0

        def command(host, part=None):
            home = tmp_path / "opt" / (part or f"host-{host}") / "current"
            return [*lab.on(host), home / "venv/bin/python", home / "run.py"]

        generate = [*command("head", "runner"), "generate", "--ids", "3", "--json"]
        assert "not a loopback address" in refusal(subprocess.run(generate, capture_output=True, text=True))
        with Fleet(bundle, "--keys", keys, command=command):
            found = json.loads(subprocess.check_output([*generate, "--keys", keys]))
        assert (found["ids"], found["devices"]) == (alone.generate([3]).ids, ["head", "board"])

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, lab, tmp_path_factory):
        """Its address, its environment, and the folder that gets the parts."""
        cache = tmp_path_factory.mktemp("ray")
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "XDG_CACHE_HOME": str(cache)}
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex()
        address = f"{lab.addresses['head']}:6379"
        for name, role in (
            ("head", ["--head", "--include-dashboard=false"]),
            ("board", ["--address", address]),
        ):
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, "--num-cpus=0"]
            start += ["--node-ip-address", lab.addresses[name], "--object-store-memory=100000000"]
            subprocess.run([*lab.on(name), *start], env=environment, check=True, stdout=subprocess.DEVNULL)
        return address, environment, cache

    def test_ray_places_ships_restarts_and_replicates(self, lab, bundle, cluster, alone):
        cache = cluster[-1]
        with self.runner(lab, bundle, cluster, alone, 2) as plans:
            assert plans() == "['main', 'main']"
            assert {path.name for path in cache.glob("qplan/parts/board/7101/part/hosts/*")} == {"board"}
            for pattern in (f"{cache}.* worker --host board", "^ray::Keeper"):
                self.kill(lab, pattern)
                assert "without board" in plans()
                until(lambda: plans() == "['main', 'main']")

    def test_ray_runs_a_group_and_restarts_a_follower(self, lab, trio, cluster, alone, tmp_path):
        head, board = lab.addresses.values()
        addresses = {"left": f"{head}:7301", "middle": f"{board}:7302", "right": f"{board}:7303"}
        with self.runner(lab, rehomed(trio, tmp_path / "bundle", addresses), cluster, alone, 1) as plans:
            assert plans() == "['main']"
            self.kill(lab, "worker --host right")
            until(lambda: "without" in plans())
            until(lambda: time.sleep(0.2) or plans() == "['main']")

    @staticmethod
    def kill(lab, pattern):
        victims = lab.processes("board", pattern)
        assert victims
        for victim in victims:
            victim.kill()

    @staticmethod
    @contextlib.contextmanager
    def runner(lab, bundle, cluster, alone, replicas):
        """Gives a function that checks two answers, and returns each replica's plan."""
        address, environment, _ = cluster
        script = (
            "import run, sys\n"
            f"with run.load(ray={address!r}, replicas={replicas}) as model:\n"
            "    for _ in sys.stdin:\n"
            "        answers = model.generate_batch([[3], [3]])\n"
            "        copies = getattr(model.pipeline, 'copies', [model.pipeline])\n"
            "        plans = [copy.plan.name for copy in copies]\n"
            "        print([each.ids for each in answers], plans, flush=True)\n"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [*lab.on("head"), sys.executable, "-B", "-c", script]
        tokens = str([alone.generate([3]).ids] * 2)
        with subprocess.Popen(command, cwd=bundle, env=environment, **pipes) as runner:

            def plans():
                print(file=runner.stdin)
                line = runner.stdout.readline()
                assert line.startswith(tokens)
                return line.removeprefix(tokens).strip()

            yield plans
        assert runner.returncode == 0
        until(lambda: not lab.processes("board", "run.py worker"))
