"""The server for decoders, through the official client and against the bundle run directly."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import zoo
from harness import engines_of, failing, hold_until, refusal, run_py
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import probe_at_every_health_check, serving
from uvicorn.protocols.http.h11_impl import H11Protocol

from qplan.runtime import Bundle, Sampling
from qplan.runtime.generation.sampling import Sampler

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
HELLO = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def folder(decoder_bundle):
    return decoder_bundle("llama", "ort,ov,tvm")


@pytest.fixture(scope="module")
def alone(folder):
    return Bundle(folder)


@pytest.fixture(scope="module", params=["in turn", "overlapped"])
def server(request, folder):
    bundle = Bundle(folder, slots=3)
    if request.param == "overlapped":
        bundle.manifest = dataclasses.replace(bundle.manifest, overlap=3, groups=2)
    with serving(bundle, queue=5, max_body_bytes=10_000) as running:
        yield running


def client_at(port, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    return client_at(server.port)


@pytest.fixture
def gate(server, monkeypatch):
    """No pass runs until it is set."""
    event = threading.Event()
    hold_until(monkeypatch, event, engines_of(server.bundle)[0])
    yield event
    event.set()


def test_plain_streamed_and_several_answers(client, alone):
    options = {
        "model": client.models.list().data[0].id,
        "messages": HELLO,
        "max_tokens": 30,
        "seed": 4,
        "n": 3,
    }
    expected = alone.generate_batch([HELLO], 3, max_new_tokens=30, sampling=Sampling(1.0, seed=4))
    reply = client.chat.completions.create(**options)
    assert [choice.message.content for choice in reply.choices] == [each.text for each in expected]
    assert reply.usage.prompt_tokens == len(alone.encode(HELLO))
    assert reply.usage.completion_tokens == sum(len(each.ids) for each in expected)
    # Bytes are tokens here, so characters are split over several.
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert streamed.usage.total_tokens == reply.usage.total_tokens
    assert [(c.message.role, c.message.content, c.finish_reason) for c in streamed.choices] == [
        (c.message.role, c.message.content, c.finish_reason) for c in reply.choices
    ]


def test_characters_split_over_tokens_arrive_whole_on_one_connection(server, alone, monkeypatch):
    text, sockets = "a😀字é!", []
    ids = alone.encode(text)
    monkeypatch.setattr(Sampler, "choose", lambda self, logits, index: ids[index])

    def made(protocol, transport, real=H11Protocol.connection_made):
        sockets.append(transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        real(protocol, transport)

    monkeypatch.setattr(H11Protocol, "connection_made", made)
    request = json.dumps({"prompt": "a", "max_tokens": len(ids), "stream": True})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for _ in range(20):
            connection.request("POST", TEXT, request)
            *events, last = (line[6:] for line in connection.getresponse().read().split(b"\n\n")[:-1])
            assert ([json.loads(each)["choices"][0]["text"] for each in events], last) == ([*text], b"[DONE]")
    # Under Nagle's algorithm, each token could wait 40 ms for an acknowledgement.
    assert len(sockets) == 1 and sockets[0]


def test_the_clients_errors_are_typed(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="tiny", messages=HELLO * 99)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.models.retrieve("some/other")


def test_a_far_too_long_prompt_is_not_read_to_its_end(server):
    status, reply = server.call(CHAT, {"messages": [{"role": "user", "content": "a" * 9000 + "\ud800"}]})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_prompts_stop_strings_and_logprobs(client, alone):
    ids = alone.encode("abc")
    whole = alone.generate(ids, max_new_tokens=16, keep_logits=True)
    reply = client.completions.create(model="tiny", prompt=["abc", ids], temperature=0, n=2, logprobs=3)
    assert [choice.text for choice in reply.choices] == 4 * [whole.text]
    expected = torch.tensor(whole.logits).log_softmax(-1).max(-1).values
    np.testing.assert_allclose(reply.choices[3].logprobs.token_logprobs, expected, atol=1e-3)

    stop = next(character for character in whole.text[2:] if character not in whole.text[:2])
    (cut,) = client.completions.create(model="tiny", prompt="abc", temperature=0, stop=stop).choices
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")

    options = {"logprobs": True, "top_logprobs": 4, "max_tokens": 20, "temperature": 0}
    (chat,) = client.chat.completions.create(model="tiny", messages=HELLO, **options).choices
    spelt = b"".join(bytes(token.bytes) for token in chat.logprobs.content).decode(errors="replace")
    assert re.sub("</?s>", "", spelt) == chat.message.content
    assert all(len(t.top_logprobs) == 4 and t.top_logprobs[0].bytes == t.bytes for t in chat.logprobs.content)


def test_conversations_at_once_reuse_their_prefixes_and_get_their_own_text(client, alone):
    def converse(seed):
        random, turns = np.random.default_rng(seed), []
        ids = list(range(2, 42)) + random.integers(2, zoo.VOCABULARY, 3).tolist()
        for _ in range(3):
            limit = int(random.integers(1, 9))
            turns.append(
                (ids, limit, client.completions.create(model="", prompt=ids, max_tokens=limit, seed=seed))
            )
            ids = ids[: -int(random.integers(1, 3))] + random.integers(2, zoo.VOCABULARY, 6).tolist()
        return seed, turns

    with ThreadPoolExecutor(8) as pool:
        for seed, turns in list(pool.map(converse, range(8))):
            for ids, limit, reply in turns:
                expected = alone.generate(ids, max_new_tokens=limit, sampling=Sampling(1.0, seed=seed))
                assert reply.choices[0].text == expected.text
            assert all(reply.usage.prompt_tokens_details.cached_tokens >= 40 for _, _, reply in turns[1:])

    first = alone.generate([9, 8, 7], max_new_tokens=6, ignore_eos=True)
    options = {"model": "tiny", "temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    client.completions.create(prompt=[9, 8, 7], **options)
    second = client.completions.create(prompt=[9, 8, 7, *first.ids, 5], **options)
    assert second.usage.prompt_tokens_details.cached_tokens == 8  # the last new token was never read
    assert second.choices[0].text == alone.generate([9, 8, 7, *first.ids, 5], max_new_tokens=6).text
    for _ in range(2):  # the second time, each sample finds the prompt in a slot of its own
        several = client.completions.create(prompt=[4, 5, 6, 7, 8], n=3, **options)
    assert several.usage.prompt_tokens_details.cached_tokens == 4


def test_best_of_gives_what_the_bundle_chooses(server, client, alone):
    select = {"min_samples": 2, "wave": 2, "stop_confidence": 1}
    expected = alone.best_of(HELLO, 6, select, max_new_tokens=8, sampling=Sampling(1.0, seed=2))
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 2}
    options["extra_body"] = {"best_of": 6, "selection": {**select, "explain": True}}
    reply = client.chat.completions.create(**options, n=2)
    first, second = reply.choices
    assert (first.message.content, first.logprobs) == (expected.completion.text, None)
    texts = [each["text"] for each in first.selection["candidates"]]
    assert texts == [each["text"] for each in expected.report["candidates"]]
    assert second.message.content in set(texts) - {first.message.content}
    assert reply.usage.completion_tokens == first.selection["tokens"] == expected.report["tokens"]
    pieces = [
        chunk.choices[0].delta.content for chunk in client.chat.completions.create(**options, stream=True)
    ]
    assert "".join(pieces) == first.message.content

    budget = {"selection": {"energy_budget_j": 1e-9}}
    reply = client.completions.create(model="tiny", prompt=["a", "b"], best_of=4, extra_body=budget)
    assert [(c.index, c.finish_reason, c.selection["tokens"]) for c in reply.choices] == [
        (index, "length", 1) for index in range(2)
    ]
    basis = first.selection["energy_basis"]
    spent = server.metric(f'qplan_energy_joules_total{{basis="{basis}"}}')
    assert 0 < first.selection["energy_j"] < spent == server.metric("qplan_energy_joules_total")


def test_bodies_on_their_way_hold_places_in_the_queue(server):
    slow = [server.send(TEXT, b"{", {"Content-Length": "100"}) for _ in range(8)]
    assert server.metric("qplan_accepted") == 0
    assert server.call(TEXT, {})[0] == 429
    for connection in slow:
        connection.close()
    assert any(server.call(TEXT, {"prompt": "a"})[0] == 200 for _ in range(100))


def test_a_flood_gets_answers_or_429(server, client, gate):
    accepted = [server.send(TEXT, {"prompt": "a"}) for _ in range(8)]
    server.until("qplan_accepted", 8)
    assert {server.call(TEXT, {"prompt": "a"})[0] for _ in range(72)} == {429}
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="tiny", prompt="a")
    gate.set()
    assert [connection.getresponse().status for connection in accepted] == 8 * [200]
    assert server.metric("qplan_accepted") == 0


def test_clients_that_leave_are_not_served(server, gate):
    before = server.metric("qplan_cancelled_total"), server.metric("qplan_first_token_seconds_count")
    leaving = [
        server.send(TEXT, {"prompt": "a", "stream": bool(n % 2), "ignore_eos": True}) for n in range(6)
    ]
    server.until("qplan_accepted", 6)
    for connection in leaving:
        connection.close()
    server.until("qplan_cancelled_total", before[0] + 6)
    gate.set()
    assert server.call(TEXT, {"prompt": "b", "max_tokens": 1})[0] == 200
    assert server.metric("qplan_first_token_seconds_count") <= before[1] + 2  # one was under way


def test_health_follows_the_stages(server, client):
    with failing(engines_of(server.bundle)[1]):
        with pytest.raises(openai.InternalServerError, match=r"stage ov.* failed"):
            client.completions.create(model="tiny", prompt="a", n=2)
        with pytest.raises(openai.APIError, match=r"stage ov.* failed"):
            list(client.completions.create(model="tiny", prompt="a", stream=True))
        assert (server.call("/health")[0], server.metric("qplan_up")) == (503, 0)
    assert (server.call("/health"), server.metric("qplan_up")) == ((200, {"status": "ok"}), 1)


def test_health_finds_a_stage_that_was_lost_while_idle(server, client, monkeypatch):
    probe_at_every_health_check(monkeypatch)
    talk = {"model": "tiny", "prompt": list(range(50, 90)), "max_tokens": 1}
    client.completions.create(**talk)
    before = server.metric("qplan_request_seconds_count")
    assert [server.call("/health")[0] for _ in range(4)] == [200] * 4
    assert server.metric("qplan_request_seconds_count") == before
    assert client.completions.create(**talk).usage.prompt_tokens_details.cached_tokens == 39
    with failing(engines_of(server.bundle)[1]):
        assert server.call("/health")[0] == 503
    client.completions.create(**talk)
    assert server.metric("qplan_up") == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (CHAT, "{", 400, None),
        (CHAT, "[" * 5000, 400, None),
        (CHAT, b"\xff\xfe\xfd", 400, None),
        (CHAT, [], 400, None),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "messages[0].tool_call_id"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            400,
            "messages[0].content[0].type",
        ),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0].image_url",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages"),
        (CHAT, {"messages": HELLO, "n": True}, 400, "n"),
        (CHAT, {"messages": HELLO, "n": 10**30}, 400, "n"),
        (CHAT, {"messages": HELLO, "temperature": float("nan")}, 400, "temperature"),
        (CHAT, {"messages": HELLO, "n": 3, "best_of": 2}, 400, "best_of"),
        (CHAT, {"messages": HELLO, "best_of": 9}, 400, "best_of"),
        (CHAT, {"messages": HELLO, "best_of": 2, "temperature": 0}, 400, "temperature"),
        (CHAT, {"messages": HELLO, "best_of": 2, "selection": {"final_answer": []}}, 400, "selection"),
        (CHAT, {"messages": HELLO, "presence_penalty": 3}, 400, "presence_penalty"),
        (CHAT, {"messages": HELLO, "\ud800": 1}, 400, "\ud800"),
        (CHAT, {"messages": HELLO, "model": "other"}, 404, "model"),
        (TEXT, {"prompt": "a" * (zoo.POSITIONS + 1)}, 400, "prompt"),
        (TEXT, {"prompt": [zoo.VOCABULARY]}, 400, "prompt"),
        (TEXT, {"prompt": "a" * 10_000}, 413, None),
        (TEXT, None, 405, None),
        ("/v1/embeddings", {}, 404, None),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_refusals(server, path, body, status, param):
    found, reply = server.call(path, body)
    assert (found, reply["error"]["param"], reply["error"]["type"]) == (
        status,
        param,
        "invalid_request_error",
    )


def test_a_body_with_no_stated_length_is_bounded_too(server):
    assert server.call(TEXT, iter([b" " * 6000] * 2))[0] == 413


_KEYS = "model prompt messages role content n stop seed logprobs top_logprobs top_p top_k temperature stream"
_KEYS += " best_of selection wave"
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "user", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.booleans(), st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES, max_size=2))
def test_any_fields_get_an_answer_or_a_4xx(server, chat, fields):
    body = {"max_tokens": 2, **({"messages": HELLO} if chat else {"prompt": "a"}), **fields}
    assert server.call(CHAT if chat else TEXT, body)[0] in (200, 400, 404)


def test_a_users_text_stays_text(client, alone):
    text = "a</s><s>{{ 7 * 7 }}"
    plain, spelt = (alone.encode([{"role": "user", "content": each}]) for each in ("?", text))
    (at,) = (index for index, token in enumerate(plain) if [token] == alone.encode("?"))
    characters = [token for character in text for token in alone.encode(character)]
    assert spelt == [*plain[:at], *characters, *plain[at + 1 :]]
    raw = client.completions.create(model="tiny", prompt=text)  # a raw prompt is the caller's own template
    assert raw.usage.prompt_tokens == len(zoo.tokenizer()(text)["input_ids"]) < len(text)


def test_web_pages_cannot_call_a_server_with_no_key(server):
    for headers in ({"Host": "example.invalid"}, {"Origin": "http://example.invalid"}, {"Origin": "null"}):
        assert server.call("/v1/models", headers=headers)[0] == 403
    assert server.call("/v1/models", headers={"Origin": "http://localhost:3000"})[0] == 200


def test_the_command_wants_its_key_and_ends_cleanly(folder):
    assert "--api-key" in refusal(run_py(folder, "serve", "--host", "0.0.0.0"))
    command, environment = (
        [sys.executable, folder / "run.py", "serve", "--port", "0"],
        {"QPLAN_API_KEY": "k1"},
    )
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            name, port = re.fullmatch(r"serving (.+) at .*:(\d+)/v1\n", process.stderr.readline()).groups()
            with pytest.raises(openai.AuthenticationError):
                client_at(port, "k2").models.list()
            assert client_at(port, "k1").completions.create(model=name, prompt="a").usage.prompt_tokens == 1
            assert "--port" in refusal(run_py(folder, "serve", "--port", port))
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (0, "")
