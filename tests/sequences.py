"""Steps a decoder's bundle beside PyTorch."""

import functools

import numpy as np
import zoo
from harness import assert_close, eager, executor_of

from qplan.runtime import Bundle
from qplan.runtime.engines import Chunk


def tokens(count, seed):
    return np.random.default_rng(seed).integers(0, zoo.VOCABULARY, count).tolist()


@functools.cache
def model(name):
    return zoo.decoder(name)


class Sequences:
    """Drives an executor, and holds every step against PyTorch on each slot's whole history."""

    def __init__(self, name, bundle, tolerance=1e-4):
        """`bundle` is a folder, or a Bundle of four slots."""
        bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle, slots=4)
        self.tolerance = tolerance
        self.name, self.executor, self.held = name, executor_of(bundle), {}

    def step(self, *moves, phase=None):
        """Each move is (slot, position, new ids)."""
        chunks = [Chunk(slot, position, len(ids), len(ids)) for slot, position, ids in moves]
        found = self.executor.step([token for _, _, ids in moves for token in ids], chunks, phase)
        expected = []
        for slot, position, ids in moves:
            self.held[slot] = self.held.get(slot, [])[:position] + ids
            expected.append(self.logits(self.held[slot])[position:])
        self.compare(found, expected)
        return found

    def compare(self, found, expected):
        """`expected` holds the rows of each move."""
        assert_close(found, np.concatenate(expected), self.tolerance)

    def logits(self, ids):
        return eager(lambda x: model(self.name)(x).logits, [ids])[0][0]

    def prefill(self, slot, ids):
        """From the start, in as many passes as it takes. Returns the last token's logits, unchecked."""
        self.held[slot] = ids
        return self.executor.prefill(slot, ids)

    def fork(self, source, target):
        self.executor.fork(source, target)
        self.held[target] = self.held.get(source, [])

    def state(self, slot):
        return self.executor.export_state(slot)

    def take(self, slot, giver, source, length):
        """Imports the first tokens of a slot of `giver`, which may be another bundle's sequences or these."""
        self.executor.import_state(slot, giver.state(source), length)
        self.held[slot] = giver.held.get(source, [])[:length]

    def spoil(self, slot):
        """Turns all of the slot's state into NaN."""
        state = {name: part * np.nan for name, part in self.state(slot).items()}
        self.executor.import_state(slot, state, len(self.held[slot]))

    def wander(self, calls=40, context=32):
        """Seeded steps, batches, rewinds, forks and copies, in either phase."""
        random = np.random.default_rng(0)
        for call in range(calls):
            slots = random.permutation(4).tolist()
            held = [self.held.get(slot, []) for slot in slots]
            if call % 5 == 3:
                self.fork(slots[0], slots[1])
            elif call % 7 == 4:
                self.take(slots[1], self, slots[0], len(held[0]))
            else:
                moves = []
                for slot, ids in zip(slots[: random.integers(1, 4)], held, strict=False):
                    position = max(0, min(len(ids), context - 1) - int(random.choice([0, 0, 1, 11])))
                    count = min(int(random.choice([1, 1, 2, 9, 17])), context - position)
                    moves.append((slot, position, tokens(count, call + slot)))
                self.step(*moves, phase=random.choice(["prefill", "decode"]))

    def outlive_nan(self, context=32):
        """Rows of NaN are rewound, freed and overwritten, and later steps must not show it."""
        self.step((0, 0, tokens(context, 0)))
        sound = self.state(0)
        kept = np.arange(context)[:, None] < 5
        spoilt = {name: np.where(kept, part, np.nan) for name, part in sound.items()}
        for slot in (1, 2, 3):
            self.executor.import_state(slot, spoilt, context)
            self.held[slot] = self.held[0]
        self.executor.free(2)
        self.executor.import_state(3, sound, 9)
        self.step((1, 5, [7]), (2, 0, [8, 9]), (3, 9, [1, 2, 3]), phase="decode")
        self.step((1, 6, [7]), (2, 2, [8]), (3, 12, [1]))
