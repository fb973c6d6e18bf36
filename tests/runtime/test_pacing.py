"""When to draft and how much, with scripted models on a fake clock."""

import types

import numpy as np
import pytest

from qplan.runtime import Sampling
from qplan.runtime.generation.scheduler import Scheduler
from qplan.runtime.generation.sequence import Request, TokenSequence
from qplan.runtime.generation.speculation.draft import DraftModel
from qplan.runtime.generation.speculation.pacing import LONGEST_DRAFT, PassCosts

VOCABULARY, CONTEXT, PROMPT = 4000, 4000, 40
NOVEL = np.random.default_rng(0).permutation(VOCABULARY).tolist()
ENGINES = {
    "bound by memory": lambda width: 0.95 + 0.05 * width,
    "dear tokens": lambda width: 0.6 + 0.4 * width,
    "a dear second token": lambda width: 1 if width == 1 else 1.8 + 0.05 * width,
    "no gain from width": lambda width: 1.2 * width - 0.2,
}


class Scripted:
    """A pipeline whose model follows `text`, whatever it is fed. `right` is the share that it gets right."""

    slots, vocabulary, rewind, prefill_chunk, pipeline_chunk = 1, VOCABULARY, None, CONTEXT, 0

    def __init__(self, clock, text, cost, right=1.0):
        self.routes, self.clock, self.text, self.cost, self.widths = {"decode": []}, clock, text, cost, []
        self.right = np.random.default_rng(1).random(len(text) + 1) < right

    def can_resume(self, slot, position):
        return True

    def hidden_rows(self, slot):
        return None

    def step(self, ids, chunks, phase, sampling=None):
        (chunk,) = chunks
        if phase == "decode":
            self.clock.now += self.cost(chunk.count)
            self.widths.append(chunk.count)
        return self.logits(range(chunk.end - chunk.keep + 1, chunk.end + 1))

    def logits(self, places):
        rows = np.zeros((len(places), VOCABULARY), np.float32)
        for row, place in zip(rows, places, strict=True):
            row[self.text[place] - (not self.right[place])] = 1
        return rows


class ScriptedDraft(Scripted):
    """A draft's positions may skip text, so it goes by the last token, which `NOVEL` never repeats."""

    def step(self, ids, chunks, phase):
        self.clock.now += self.cost(len(ids))
        return self.logits([(self.text.index(ids[-1]) + 1) % len(self.text)])


def run(text, count, cost, draft=None, open_ended=True, limit=3000, rewind=None):
    """The speed-up over plain decoding, and the width of each pass. `draft` is (cost, share right)."""
    clock = types.SimpleNamespace(now=0.0)
    model = Scripted(clock, text, cost)
    model.rewind = rewind
    if draft:
        share, right = draft
        small = ScriptedDraft(clock, text, lambda width: share * (0.9 + 0.1 * width), right)
        decoder = types.SimpleNamespace(vocabulary=VOCABULARY, max_context=CONTEXT)
        draft = DraftModel(small, decoder, lambda: clock.now)
    # An open-ended answer is allowed far more tokens than it takes.
    request = Request(
        text[:PROMPT], limit if open_ended else count, Sampling(), (), [-1] * open_ended, False, True
    )
    answer, batch = (
        TokenSequence(request, 0, CONTEXT, None),
        Scheduler(model, PassCosts(), draft, lambda: clock.now),
    )
    batch.add([answer])
    while len(answer.ids) < count:
        batch.step()
    assert answer.ids == text[PROMPT : PROMPT + len(answer.ids)]
    return (len(answer.ids) - 1) / answer.last_token_s, model.widths


def teasing(run_length):
    """Copies of the prompt that break off just as they begin to look safe."""
    starts = np.random.default_rng(2).integers(0, PROMPT - run_length, 600)
    copies = ([*NOVEL[start : start + run_length], NOVEL[100 + n]] for n, start in enumerate(starts))
    return NOVEL[:PROMPT] + [token for copy in copies for token in copy]


@pytest.mark.parametrize("engine", list(ENGINES)[:3])
def test_a_repeated_passage_is_much_faster(engine):
    speed, widths = run(NOVEL[:PROMPT] * 10, 120, ENGINES[engine])
    assert speed > 1.5
    assert max(widths) >= 6


def test_novel_text_is_never_drafted():
    assert set(run(NOVEL, 200, ENGINES["bound by memory"])[1]) == {1}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [4, 24, 64, 400])
def test_misleading_text_loses_little(engine, count):
    for text in (NOVEL[:PROMPT] * 20, *map(teasing, (2, 3, 4, 6, 9))):
        assert run(text, count, ENGINES[engine])[0] >= 0.95


@pytest.mark.parametrize("open_ended", [True, False])
@pytest.mark.parametrize("draft", [(0.05, 0.0), (0.35, 0.0), (0.35, 0.5), (1.0, 1.0), (5.0, 1.0)], ids=str)
def test_a_useless_or_slow_draft_loses_little(draft, open_ended):
    for count in (4, 8, 16, 32, 64, 400):
        speed, widths = run(NOVEL, count, ENGINES["bound by memory"], draft, open_ended)
        assert speed >= 0.95
    assert widths.count(1) > 0.8 * len(widths)


@pytest.mark.parametrize("count", [64, 128])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_draft_is_tried_on_an_ordinary_answer(engine, count):
    for right in (0.0, 0.5, 0.9):
        speed, widths = run(NOVEL, count, ENGINES[engine], (0.35, right), limit=count)
        assert speed >= 0.95
        assert max(widths) > 1
    assert speed > 1.1 or engine != "bound by memory"


def test_drafts_are_longer_the_more_are_accepted():
    (fair, short), (good, long) = (run(NOVEL, 400, ENGINES["bound by memory"], (0.1, p)) for p in (0.6, 0.95))
    assert 1.2 < fair < good
    assert 2 * np.mean(short) < np.mean(long)


def test_it_comes_back_after_a_losing_stretch():
    text = teasing(3)[:300] + NOVEL[1000:1040] * 10
    assert np.mean(run(text, 600, ENGINES["dear tokens"])[1][-10:]) > 4


def test_a_stall_does_not_bar_a_width_for_good():
    stalls = [3.0]
    widths = run(NOVEL[:PROMPT] * 20, 500, lambda width: 1 + (stalls.pop() if width > 1 and stalls else 0))[1]
    assert not stalls
    assert widths[-2] == 16


@pytest.mark.parametrize("rewind", [0, 2, 100])
def test_no_draft_is_longer_than_the_state_can_rewind(rewind):
    _, widths = run(NOVEL[:20] * 20, 300, ENGINES["bound by memory"], rewind=rewind)
    assert max(widths) - 1 == min(rewind, LONGEST_DRAFT)
