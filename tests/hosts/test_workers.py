"""Stages on workers give what one process gives, and a worker survives whatever it is sent."""

import dataclasses
import json
import random
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
import zmq
import zoo
from fleet import Fleet, loopback, serving, write_target
from harness import ZOO, assert_close, before_each, compile_to, eager, executor_of, refusal, run_py
from schemas import PERSON, is_valid

from qplan.data.plan import Search
from qplan.runtime import Bundle, BundleError, Links, Sampling
from qplan.runtime.engines import Chunk
from qplan.runtime.format.manifest import digest, read_manifest
from qplan.runtime.generation.sequence import TokenSequence
from qplan.runtime.generation.settings import GenerationSettings
from qplan.runtime.generation.speculation.lookup import Lookup
from qplan.runtime.generation.speculation.pacing import Pacer
from qplan.runtime.hosts import frames, remote, sampling, stages
from qplan.runtime.hosts.frames import Ask, Call, Done, Failed, Frame, Open, Pass, Status
from qplan.runtime.hosts.worker import Worker
from qplan.runtime.inputs import feeds
from qplan.runtime.sampling_params import SamplingParams

PROMPTS = [[5, 6, 7, 5, 6, 7, 5, 6], [9], list(range(2, 40))]
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}


class Client:
    """Speaks to a worker directly."""

    def __init__(self, bundle, host):
        self.bundle, self.host = digest(bundle), host
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.routing_id, self.socket.linger, self.socket.rcvtimeo = b"test", 0, 30_000
        self.socket.connect(f"tcp://{read_manifest(bundle).deployment.hosts[host]}")

    def __enter__(self):
        while isinstance(self.ask(Open(self.bundle, self.host, 1, 1.0)), Failed):  # the last runner lingers
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, parts):
        self.socket.send_multipart(parts)
        return frames.decode(self.socket.recv_multipart()).message

    def ask(self, message, arrays=None, generation=0, session="test"):
        return self.send(frames.encode(Frame(session, generation, 1, message, arrays or {})))


def ids(results):
    return [result.ids for result in results]


def test_every_way_to_generate_gives_the_tokens_of_one_process(pair, fleet, alone):
    sampled = {**OPTIONS, "sampling": Sampling(0.9, top_k=40, seed=3), "logprobs": 2}
    with Bundle(pair) as split:
        first = split.generate(PROMPTS[0], **OPTIONS)
        assert (first.ids, first.devices) == (alone.generate(PROMPTS[0], **OPTIONS).ids, ["a", "b"])
        assert ids(split.generate_batch(PROMPTS, **OPTIONS)) == ids(alone.generate_batch(PROMPTS, **OPTIONS))
        ours, theirs = (each.generate_batch(PROMPTS, 3, **sampled) for each in (split, alone))
        assert ids(ours) == ids(theirs)
        for found, expected in zip(ours[0].logprobs, theirs[0].logprobs, strict=True):
            assert found.logprob == pytest.approx(expected.logprob, abs=1e-3)
            assert [token for token, _ in found.top] == [token for token, _ in expected.top]
        assert_close(*(each.generate([3], keep_logits=True, **OPTIONS).logits for each in (split, alone)))


def test_the_head_applies_the_generation_config_to_drafted_rows(alone):
    penalties = Sampling(1.0, presence_penalty=-1.0, frequency_penalty=2.0, logit_bias={7: 6, 6: -100})
    (answer,) = alone.answers([5, 6], sampling=penalties, **OPTIONS)
    settings = GenerationSettings(repetition_penalty=9.0, no_repeat_ngram_size=2)
    answer = TokenSequence(dataclasses.replace(answer.request, settings=settings), 0, zoo.POSITIONS, None)
    rows = np.random.default_rng(0).normal(size=(6, zoo.VOCABULARY)).astype(np.float32)
    rows[:, 5:7] += 9
    drafted = [answer.take(row) for row in rows]
    answer.ids.clear()
    chunks = [Chunk(0, 1, 6, 6)]
    wanted, texts = sampling.sent_for(chunks, [answer.sampling_params], [[5, 6, *drafted[:-1]]])
    sent = frames.decode(
        frames.encode(Frame("", 0, 0, Pass((), (*wanted,)), texts | {"out.logits": rows[None]}))
    )
    chosen = sampling.choose(sent.arrays, chunks, sent.message.draws, lambda: settings)
    assert [choice.token for choice in sampling.rows_of(chosen)] == drafted


@pytest.mark.parametrize("release", ["this", "an earlier"])
def test_a_head_on_another_host_follows_a_grammar_and_penalties(pair, fleet, alone, monkeypatch, release):
    """With drafts, and with forced tokens. A head that would skip the masks is asked for logits."""
    people = {"type": "array", "items": PERSON, "minItems": 2, "maxItems": 3}
    drawn = Sampling(1.0, seed=0, frequency_penalty=0.1, repetition_penalty=1.1, logit_bias={40: 2})
    options, chosen = {"json_schema": people, "sampling": drawn, "max_new_tokens": 300}, []
    expected = alone.generate_batch(PROMPTS[:2], speculation=False, **options)
    monkeypatch.setattr(Pacer, "choose", lambda self, offer, *_: (2.0, min(len(offer.chances), 3)))
    monkeypatch.setattr(Pacer, "note_draft", lambda *_: None)
    monkeypatch.setattr(Pacer, "note_plain", lambda *_: None)
    monkeypatch.setattr(Lookup, "chance", 1.0)
    before_each(monkeypatch, remote, "rows_of", chosen.append)
    if release != "this":
        monkeypatch.setattr(remote.RemoteEngine, "sampling_version", 1)
    with Bundle(pair, 2) as split:
        assert ids(split.generate_batch(PROMPTS[:2], logprobs=0, **options)) == ids(expected)
        found = split.generate(PROMPTS[0], speculation=True, **options)
    assert found.ids == expected[0].ids and found.speculation and is_valid(found.text, people)
    assert bool(chosen) == (release == "this")


def test_only_tokens_come_back_and_activations_never_pass_the_runner(pair, fleet, monkeypatch):
    decode, sizes = frames.decode, []
    with Bundle(pair) as split:
        split.generate([3], max_new_tokens=1)
        monkeypatch.setattr(
            frames, "decode", lambda parts: sizes.append(sum(map(len, parts))) or decode(parts)
        )
        split.generate(PROMPTS[2], sampling=Sampling(1.0), speculation=False, **OPTIONS)
    assert len(sizes) == 12
    assert max(sizes) < 200 < 4 * zoo.VOCABULARY


def test_phases_and_the_runners_own_device_mix_with_workers(
    decoder_folder, alone, tmp_path, log, monkeypatch
):
    devices = {"own": {"backend": "onnx"}, "x": {"host": "far", "backend": "onnx"}}
    devices["y"] = {"host": "far", "backend": "tvm"}
    target = write_target(tmp_path / "edge.yaml", loopback("far"), devices, workload={"concurrency": 3})
    pins = Search(prefill="x,y", decode="own,y,own")
    folder = compile_to(tmp_path / "bundle", decoder_folder("llama"), pins, target=target)
    with Fleet(folder) as fleet, Bundle(folder) as mixed:
        assert ids(mixed.generate_batch(PROMPTS, **OPTIONS)) == ids(alone.generate_batch(PROMPTS, **OPTIONS))
        assert not log
        with monkeypatch.context() as patch:  # as for the workers of a bundle from an earlier release
            patch.setattr(frames, "STATE_LAYOUT", 0)
            assert "PyTorch's answer" in list(mixed.check())[-1]
            found, expected = (each.generate_batch(PROMPTS, **OPTIONS) for each in (mixed, alone))
        assert (ids(found), ["of another release" in line for line in log]) == (ids(expected), [True])
        fleet.kill("far")
        with pytest.raises(BundleError, match=r"stage x\.0-.* are down, and no standby.*host far \(127"):
            mixed.generate([3])
        fleet.mend()
        assert mixed.generate([3], **OPTIONS).ids == alone.generate([3], **OPTIONS).ids


def test_a_skip_connection_crosses_three_hosts(tmp_path):
    hosts = loopback("one", "two", "three")
    devices = {host: {"host": host, "backend": "onnx"} for host in hosts}
    target = write_target(tmp_path / "edge.yaml", hosts, devices, objective="throughput")
    folder = compile_to(tmp_path / "bundle", f"{ZOO}:Skips", "one,two,three", zoo.Skips.inputs, target)
    local = Bundle(folder)
    requests = [feeds.sample(local.manifest, feeds.typical_sizes(local.manifest), n) for n in range(7)]
    with Fleet(folder), local:
        results = [local.infer(requests[0]), *local.infer_many(requests[1:])]
    for request, found in zip(requests, results, strict=True):
        for ours, theirs in zip(found.values(), eager(zoo.Skips(), **request), strict=True):
            assert_close(ours, theirs)


def test_check_runs_every_plan_and_a_second_runner_is_told_to_wait(pair, fleet):
    lines = run_py(pair, "check").stdout
    assert [f"plan '{name}': the known input" in lines for name in ("main", "without a", "without b")] == [
        True
    ] * 3
    with Bundle(pair) as first:
        first.generate([3])
        assert "another runner is using it" in refusal(
            run_py(pair, "generate", "--ids", "3", "--wait", "0.5")
        )
        assert first.generate([3]).devices == ["a", "b"]


def test_mixed_compiles_a_changed_weight_and_another_protocol_are_refused(pair, fleet, tmp_path, monkeypatch):
    other = shutil.copytree(pair, tmp_path / "other")
    (other / "manifest.json").write_text((pair / "manifest.json").read_text() + "\n")
    message = refusal(run_py(other, "generate", "--ids", "3"))
    assert [digest(each)[:16] in message for each in (pair, other)] == [True, True]

    stage = other / next(stage.file for stage in read_manifest(pair).stages if stage.device == "a")
    stage.write_bytes(stage.read_bytes()[:-1] + b"?")
    free = loopback("left")["left"]
    message = refusal(run_py(other, "worker", "--host", "left", "--bind", free))
    assert read_manifest(pair).files[stage.relative_to(other).as_posix()].sha256 in message

    monkeypatch.setattr(frames, "PROTOCOL", 7)
    with pytest.raises(BundleError, match="speaks protocol 2, and this one 7"):
        Bundle(pair).generate([3])


def test_stale_frames_are_rejected(pair, fleet):
    with Client(pair, "left") as client:
        assert isinstance(client.ask(Ask(), generation=2), Status)
        assert client.ask(Ask(), generation=1).kind == "stale"
        assert client.ask(Ask(), generation=2, session="earlier").kind == "stale"


def test_fuzzed_frames_never_stop_a_worker(pair, fleet):
    chance, manifest = random.Random(0), read_manifest(pair)
    (whole,) = manifest.deployment.plans[1].phases["decode"]
    assert whole.startswith("b.")  # TVM's kernels check nothing themselves

    def number():
        return chance.choice([0, 0, 0, 1, 1, 1, 2, 3, -1, 15, 16, 10**4, 2**31, -(2**63), 2**63 - 1])

    def chunk():
        return Chunk(number(), number(), number(), number())

    def tokens():
        shape = [chance.choice([0, 1, 1, 1, 2, 3]) for _ in range(chance.choice([1, 2, 2, 2, 3]))]
        return np.full(shape, chance.choice([3, 3, -1, 2**30]), chance.choice(["int64", "int64", "float32"]))

    one = {"in.ids": np.array([[3]]), **stages.chunk_table([Chunk(0, 0, 1)])}
    (sound,) = frames.encode(Frame("test", 0, 1, Pass((whole,)), one))
    with Client(pair, "right") as client:
        for _ in range(400):
            route = chance.choice(
                [[whole], [whole], [whole, whole], [], ["?"], manifest.phases["decode"][1:]]
            )
            chunks = chance.choice([[], [chunk()], [Chunk(0, 0, 1)], [Chunk(0, 0, 1), chunk()]])
            arrays = {"in.ids": tokens(), **stages.chunk_table(chunks)}
            arrays[chance.choice(["pass.chunks", "pass.text.0", "pass.text.0", "x"])] = tokens()
            draw = SamplingParams(Sampling(1.0), number(), number(), number(), (number(),), number(), True)
            wanted = chance.choice([None, None, (), (None,), (draw,), (7,)])
            call = Call(
                chance.choice(["fork", "free", "export", "import"]),
                whole,
                number(),
                chance.choice([number(), 2**70]),
            )
            damaged = bytearray(sound)
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
            for reply in (
                client.ask(Pass(tuple(route), wanted, None, chance.choice([None, None, number()])), arrays),
                client.ask(call, {"k:x": tokens()}),
                client.send([bytes(damaged)]),
                client.send([chance.randbytes(chance.randrange(40))]),
                client.ask(Open(client.bundle, "right", 1, 1.0)),
            ):
                assert isinstance(reply, Done | Failed | Status)
        assert client.send([sound]) == Done()
        client.socket.send(bytes(frames.PART_BYTES * 2))  # ZeroMQ drops the connection
    with Bundle(pair) as split:
        assert split.generate([3]).devices == ["a", "b"]


def test_an_idle_worker_uses_no_cpu_and_ends_on_sigterm(pair, fleet):
    def used_s():
        return np.array([sum(psutil.Process(each.pid).cpu_times()[:2]) for each in fleet.workers.values()])

    with Bundle(pair) as split:
        assert split.generate([3]).devices == ["a", "b"]
    time.sleep(0.3)
    before = used_s()
    time.sleep(1)
    assert max(used_s() - before) < 0.025
    fleet.signal("left", signal.SIGTERM)
    assert fleet.workers["left"].wait(60) == 0


def test_loading_is_not_death(pair, fleet, monkeypatch):
    fleet.kill("left")
    load = stages.HostStages.load
    monkeypatch.setattr(
        stages.HostStages, "load", lambda self, slots: self.slots or time.sleep(2) or load(self, slots)
    )
    worker = Worker(pair, read_manifest(pair), "left", None)
    with serving(worker), Bundle(pair, links=Links(heartbeat_s=0.2, wait_s=0.7)) as split:
        assert (split.generate([3]).devices, executor_of(split).switches) == (["a", "b"], 0)


class TestKeys:
    @pytest.fixture(scope="class")
    @classmethod
    def keys(cls, pair, running, tmp_path_factory):
        home = tmp_path_factory.mktemp("keys")
        for name in ("ours", "theirs"):
            assert run_py(pair, "keygen", home / name).returncode == 0
        for host in running.hosts:
            running.kill(host)
        with Fleet(pair, "--keys", home / "ours") as fleet:
            yield home / "ours", home / "theirs", fleet

    def test_strangers_are_turned_away_and_the_worker_goes_on(self, pair, keys, alone):
        ours, theirs, fleet = keys
        for public in ours.glob("host-*.key"):  # these are no secret
            shutil.copy(public, theirs)
        for links in (Links(wait_s=1), Links(theirs, wait_s=1)):
            with pytest.raises(BundleError, match="keys do not match"):
                Bundle(pair, links=links).generate([3])
        assert "turned away the key" in fleet.log("left")
        done = run_py(pair, "generate", "--ids", "3", "--keys", ours, "--json")
        assert json.loads(done.stdout)["ids"] == alone.generate([3]).ids

    def test_keys_are_private_kept_and_outside_the_bundle(self, pair, keys):
        secret = keys[0] / "runner.key_secret"
        before = secret.read_bytes()
        assert "has every key" in run_py(pair, "keygen", keys[0]).stdout
        assert (secret.read_bytes(), secret.stat().st_mode & 0o077) == (before, 0)
        assert "inside the bundle" in refusal(run_py(pair, "keygen", pair / "keys"))

    @pytest.mark.parametrize("text", [None, "", 'public-key = "short"\nsecret-key = "\xff"\n'])
    def test_a_bad_key_file_is_named(self, pair, tmp_path, text):
        if text is not None:
            (tmp_path / "runner.key_secret").write_text(text)
        with pytest.raises(BundleError, match=r"runner\.key_secret: "):
            Bundle(pair, links=Links(tmp_path)).generate([3])

    def test_any_address_but_loopback_needs_keys(self, pair):
        done = run_py(pair, "worker", "--host", "left", "--bind", "0.0.0.0:7101")
        assert "not a loopback address" in refusal(done)
