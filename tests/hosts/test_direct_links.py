"""Direct links: whatever happens to their records, a result is right or refused, and no stranger gets in."""

import contextlib
import random
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fleet import loopback
from toy_groups import assert_same, group_of, request

from qplan.runtime.engines.exchange import DirectLink, shut
from qplan.runtime.engines.group import GroupEngine
from qplan.runtime.errors import LostError
from qplan.runtime.hosts import ciphers, frames, wires
from qplan.runtime.hosts.channels import Channel, ChannelError
from qplan.runtime.hosts.ciphers import Cipher
from qplan.runtime.hosts.wires import SECRET_BYTES, End, Wire, Wiring, WiringError

WIRE = Wire(End(None), End("left"))


def linked(near, far, cipher):
    keys = random.randbytes(32), random.randbytes(32)
    common = cipher.tag_bytes, *cipher.addresses
    return DirectLink(near, *common, *keys), DirectLink(far, *common, *keys[::-1])


@contextlib.contextmanager
def tapped(cipher, side=0, alter=lambda seen, data: data):
    """Two ends of a link, and the bytes that each has sent. `alter` edits those of one `side` on their way.

    Where it has dropped some, both ends may wait for ever. So the tap then hangs up, as a deadline would.
    """
    (near, first), (far, second) = socket.socketpair(), socket.socketpair()
    seen, altered = [bytearray(), bytearray()], threading.Event()

    def carry(own, source, target):
        with contextlib.suppress(OSError):
            while True:
                if not select.select([source], [], [], 0.1)[0]:
                    if altered.is_set():
                        break
                elif data := source.recv(1 << 20):
                    sent = alter(seen, data) if own == side else data
                    seen[own] += data
                    if sent != data:
                        altered.set()
                    target.sendall(sent)
                else:
                    break
        shut(target)

    with first, second, ThreadPoolExecutor(2) as threads:
        carried = threads.submit(carry, 0, first, second), threads.submit(carry, 1, second, first)
        try:
            yield *linked(near, far, cipher), seen
        finally:
            shut(first), shut(second)
    for each in carried:
        each.result()


def attack(seed, side, length):
    """One seeded edit, somewhere in the first `length` bytes that a side sends."""
    chance = random.Random(seed)
    place = chance.choice([chance.randrange(48), chance.randrange(length)])
    kind, edge = ("flip", "drop", "truncate", "insert", "replay", "reflect")[seed % 6], chance.random() < 0.5

    def alter(seen, data):
        if not 0 <= (at := place - len(seen[side])) < len(data):
            return b"" if at < 0 and kind == "truncate" else data
        at *= not edge  # a write begins with a record
        head, tail = data[:at], data[at:]
        return (
            head
            + {
                "flip": bytes([tail[0] ^ 1 << chance.randrange(8)]) + tail[1:],
                "drop": tail[chance.randint(1, 600) :],
                "truncate": b"",
                "insert": chance.randbytes(chance.randint(8, 600)) + tail,
                "replay": bytes(seen[side] or data) + tail,
                "reflect": bytes(seen[1 - side] or data[::-1]) + tail,
            }[kind]
        )

    return alter


@pytest.mark.parametrize("name", ciphers.NAMES)
def test_a_groups_altered_records_give_no_wrong_result_and_no_hang(tmp_path_factory, name):
    groups = [group_of(tmp_path_factory, 2, [rank]) for rank in range(2)]
    leader, passes = GroupEngine(groups[0]), [request(2, size) for size in (9, 9, 20_000, 9, 9)]

    def play(side=0, *alter):
        faults = []

        def on_fault(error):  # as the runner does
            faults.append(error)
            for group in groups:
                group.unlink(error)

        with tapped(Cipher(name), side, *alter) as (near, far, seen):
            groups[0].link({("s0", "s1"): near}, on_fault)
            groups[1].link({("s1", "s0"): far}, on_fault)
            with contextlib.suppress(LostError):
                for inputs, expected in passes:
                    assert_same(leader.step(inputs), expected)
            found = [str(each) for each in faults]
            for group in groups:
                group.unlink()
        return found, seen

    faults, seen = play()
    assert not faults
    assert not any(row[:8].tobytes() in sent for row in passes[2][0]["in.parts"] for sent in seen)
    for seed in range(24):
        side = seed // 6 % 2
        faults, _ = play(side, attack(seed, side, len(seen[side]) - 1000))
        assert faults[0].endswith(("damaged or out of step", "has closed")), seed


@pytest.mark.parametrize("name", ciphers.NAMES)
def test_a_channels_altered_records_give_no_wrong_frame(name):
    cipher, chance = Cipher(name), random.Random(0)
    sent = [[chance.randbytes(size) for size in sizes] for sizes in ([40], [40], [frames.PART_BYTES, 5], [1])]

    def received(*alter):
        found = []
        with tapped(cipher, 0, *alter) as (near, far, seen), ThreadPoolExecutor(1) as thread:
            giver, taker = Channel(near, cipher), Channel(far, cipher)
            taker.send(sent[0])
            giver.receive()
            thread.submit(lambda: [giver.send(parts) for parts in sent])
            with contextlib.suppress(ChannelError):
                while len(found) < len(sent):
                    found.append(taker.receive())
            giver.cut()
        return found, seen[0]

    found, seen = received()
    assert found == sent and sent[0][0] not in seen
    for seed in range(24):
        found, _ = received(attack(seed, 0, 200))
        assert found == sent[: len(found)] and len(found) < len(sent), seed


def test_a_cpu_without_aes_instructions_decides_the_cipher():
    assert ciphers.best_of([ciphers.NAMES, ciphers.NAMES[1:]]) == "chacha20poly1305_ietf"
    assert ciphers.best_of([ciphers.NAMES, []]) is None


class TestWiring:
    @pytest.fixture
    def ends(self):
        secrets, cipher = {WIRE: random.randbytes(SECRET_BYTES)}, Cipher(ciphers.suited()[0])
        listener, address = Wiring("left", secrets, cipher), loopback("left")
        listener.listen(address["left"])
        yield Wiring(None, secrets, cipher), listener, address, cipher
        listener.close()

    def test_strangers_neither_get_in_nor_hold_a_link_up(self, ends, monkeypatch):
        monkeypatch.setattr(wires, "_MOST_CALLERS", 4)
        dialler, listener, address, cipher = ends
        place = "127.0.0.1", int(address["left"].rpartition(":")[2])
        with contextlib.ExitStack() as stack:
            strangers = [stack.enter_context(socket.create_connection(place, 30)) for _ in range(16)]
            for number, stranger in enumerate(strangers):
                stranger.sendall(random.randbytes((0, 5, 32, 4000)[number % 4]))
            strangers.pop(0).close()
            near = Channel(dialler.connect(address, 30)[WIRE], cipher)
            far = Channel(listener.connect({}, 30)[WIRE], cipher)
            near.send([b"there"])
            far.send([b"back"])
            assert (far.receive(), near.receive()) == ([b"there"], [b"back"])
            for stranger in strangers:
                with contextlib.suppress(ConnectionResetError):
                    assert stranger.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(place)

    def test_each_end_says_what_it_missed(self, ends):
        dialler, listener, address, _ = ends
        with pytest.raises(WiringError, match="no call from the runner reached its port"):
            listener.connect({}, 0.01)
        listener.close()
        with pytest.raises(WiringError, match=r"its port \d+ cannot be reached \(Connection refused"):
            dialler.connect(address, 30)
