"""Vision-language models give transformers' logits at every step, however their images are scheduled."""

import itertools
import json
import os
import signal

import pytest
from fleet import Fleet
from harness import assert_close, executor_of, run_apart
from vision_models import IMAGE, answer, chat, picture

from qplan.runtime import Bundle, Links
from qplan.runtime.engines.deferred import DeferredEngine
from qplan.runtime.generation.speculation.pacing import Pacer
from qplan.runtime.generation.speculation.speculator import Speculator

TOKENS = 14  # past Gemma's window
OPTIONS = {"max_new_tokens": TOKENS, "ignore_eos": True, "keep_logits": True}
WIDE, TALL, OTHER = picture(40, 70), picture(33, 12, 1), picture(33, 12, 2)
CHATS = [
    chat(WIDE, "What?"),
    chat("Of ", TALL, " and\n", OTHER, ", which?"),
    chat("No image."),
    [*chat(OTHER), {"role": "assistant", "content": "Red."}, *chat("And ", picture(5, 90), "?")],
]
# Each is a family, and the splits of its tower and its decoder.
GEMMA, QWEN, RECURRENT = ("gemma3", "tvm", "tvm,ov"), ("qwen3_vl", "ov", "ov,tvm"), ("qwen3_5", "ort", "ort")
WAYS = [("smolvlm", "npu", "ort"), GEMMA, QWEN, RECURRENT]
if os.environ.get("QPLAN_EVERY_WAY"):  # several minutes
    _SPLITS = ("ort", "ort"), ("ov", "ov"), ("tvm", "tvm"), ("ort,ov", "tvm,ort")
    WAYS += [(name, *way) for name, way in itertools.product(("smolvlm", "gemma3", "qwen3_vl"), _SPLITS)]
    WAYS += [("gemma3", "npu", "npu"), ("qwen3_5", "tvm", "tvm,ov"), ("qwen2_vl", "ort", "ort")]
    WAYS += [("qwen2_5_vl", "ort,ov,tvm", "ort"), ("llava", "ort", "ort")]


def assert_follows_pytorch(family, chats, results):
    for messages, (ids, logits) in zip(chats, results, strict=True):
        expected = answer(family, messages, TOKENS)
        assert ids == expected.ids
        assert_close(logits, expected.logits)


def finished(scheduler, sequences):
    while scheduler:
        scheduler.step()
    return [(each.ids, each.completion([]).logits) for each in sequences]


def alone_and_together(run, chats, options):
    model = run.load()
    results = [*(model.generate(each, **options) for each in chats), *model.generate_batch(chats, **options)]
    return [(each.ids, each.logits) for each in results]


@pytest.mark.parametrize("way", WAYS, ids="/".join)
def test_alone_and_in_a_batch_from_the_bundles_own_process(way, built):
    assert_follows_pytorch(way[0], CHATS * 2, run_apart(built(*way), alone_and_together, CHATS, OPTIONS))


@pytest.mark.parametrize("way", [GEMMA, QWEN, RECURRENT], ids="/".join)
def test_prefix_caching_tells_images_apart_by_their_pixels(way, built):
    chats = [chat("See ", TALL, " this."), chat("See ", TALL, " that."), chat("See ", OTHER, " that.")]
    with Bundle(built(*way), 1) as model:
        scheduler, results, reused, seen = model.batch(1, reuse=True), [], [], []
        for messages in chats:
            scheduler.add(sequences := model.answers(messages, **OPTIONS))
            results += finished(scheduler, sequences)
            images = sequences[0].request.images
            reused.append(sequences[0].reused_tokens - min(images))
            seen.append(images[min(images)].tile.features is not None)
    assert_follows_pytorch(way[0], chats, results)
    if way != RECURRENT:  # whose state goes back only to the start of a prompt's last piece
        assert reused[1] > len(images) and reused[2] == 0 and seen == [True, False, True]


@pytest.mark.parametrize("way", [GEMMA, QWEN], ids="/".join)
def test_short_pieces_of_a_prompt_share_passes_with_running_answers(way, built, monkeypatch):
    monkeypatch.setattr("qplan.runtime.generation.chunk_size.ChunkSizer.tokens", lambda *_: 5)
    monkeypatch.setattr("qplan.runtime.generation.chunk_size.ChunkSizer.limit_s", lambda *_: 1e9)
    with Bundle(built(*way), 4) as model:
        scheduler, mixed = model.batch(4), 0
        scheduler.interleave()
        scheduler.add(sequences := [model.answers(each, **OPTIONS)[0] for each in CHATS])
        while scheduler:
            scheduler.step()
            mixed += len(scheduler.work) > 1 and max(scheduler.work.values()) > 2
        assert_follows_pytorch(way[0], CHATS, finished(scheduler, sequences))
    assert mixed > 3


@pytest.mark.parametrize("way", [QWEN, RECURRENT], ids="/".join)
def test_rejected_drafts_after_an_image_change_nothing(way, built, monkeypatch):
    expected = answer(way[0], CHATS[1], TOKENS).ids

    def propose(self):
        """A right token, and then the id of an image's."""
        return "lookup", [expected[len(self.sequence.ids)], IMAGE][: self.sequence.remaining - 1]

    monkeypatch.setattr(Speculator, "_propose", propose)
    for method in ("note_draft", "note_plain"):
        monkeypatch.setattr(Pacer, method, lambda *_: None)
    with Bundle(built(*way)) as model:
        found = model.generate(CHATS[1], speculation=True, **OPTIONS)
    assert 0 < found.speculation.accepted < found.speculation.drafted
    assert_follows_pytorch(way[0], CHATS[1:2], [(found.ids, found.logits)])


def test_text_never_loads_the_tower(built):
    with Bundle(folder := built(*QWEN)) as model:
        model.generate(CHATS[2], max_new_tokens=1)  # the first start checks every stage
    with Bundle(folder) as model:
        (tower,) = (each for each in executor_of(model).engines if isinstance(each, DeferredEngine))
        for messages, loads in ((CHATS[2], 0), (CHATS[0], 1)):
            model.generate(messages, max_new_tokens=1)
            assert tower.loaded.cache_info().currsize == loads


def test_a_quantised_bundle_keeps_its_tower_at_8_bits(built):
    summary = json.loads((built("llava", "ort", "ort", weights="int4") / "manifest.json").read_text())
    assert "the tower's stored weights move its features by" in summary["verification"]["checked"]
    assert summary["quantisation"]["bytes_by_precision"].keys() >= {"int4", "int8"}


def test_a_worker_is_lost_after_the_images_and_another_amid_them(on_workers):
    with Fleet(on_workers) as fleet:
        for host, ready in (("left", lambda x: len(x.ids) > 2), ("right", _has_seen_a_tile)):
            fleet.mend()
            with Bundle(on_workers, 4, Links(heartbeat_s=0.25)) as model:
                scheduler = model.batch(4)
                scheduler.add(sequences := [model.answers(each, **OPTIONS)[0] for each in CHATS])
                while not ready(sequences[1]):
                    scheduler.step()
                fleet.signal(host, signal.SIGKILL)
                assert_follows_pytorch("qwen3_vl", CHATS, finished(scheduler, sequences))
                assert executor_of(model).switches == 1


def _has_seen_a_tile(sequence):
    return any(token.tile.features is not None for token in sequence.request.images.values())
