"""How a plan with a tensor-parallel group is shown, saved and compared."""

import json

import pytest
from fleet import write_target
from harness import qplan, refusal

# So slow that even a tiny model gains from a group.
BOARD = {"backend": "tvm", "peak_flops": "20 MFLOP/s", "bandwidth": "10 MB/s"}


@pytest.fixture(scope="module")
def plans(decoder_folder, tmp_path_factory):
    """The planner's own choice, on a fast link and on a slow one."""
    folder, found = tmp_path_factory.mktemp("plans"), []
    for latency in ("10 us", "50 ms"):
        devices = {"a": BOARD, "b": BOARD | {"host": "far", "bandwidth": "8 MB/s"}}
        links = [{"between": ["a", "b"], "bandwidth": "1 Gbit/s", "latency": latency}]
        target = write_target(folder / "t.yaml", {"far": "127.0.0.1:1"}, devices, links=links)
        found.append(folder / f"{len(found)}.json")
        found[-1].write_text(qplan("plan", decoder_folder("llama"), "--target", target, "--json").stdout)
    return found


def explained(path):
    return " ".join(qplan("explain", path).stdout.split())


def test_a_group_is_shown_with_its_shares_and_its_exchanges(plans):
    (stage,) = json.loads(plans[0].read_text())["plan"]["decode"]
    assert (stage["device"], stage["devices"]) == ("a", ["a", "b"]) and stage["shares"][0] > 0.5
    text = explained(plans[0])
    for part in ("runs on a + b", f"{stage['shares'][0]:.0%} of the whole model", "its exchanges take ~"):
        assert part in text
    assert "a+b" in qplan("diff", *plans).stdout


def test_with_no_group_it_says_what_link_would_make_one_pay(plans):
    text = explained(plans[1])
    assert "a + b" not in text and "a+b would save 20% of a request's time on links of 1 Gbit/s" in text


def test_a_saved_group_whose_shares_do_not_match_its_devices_is_refused(plans, tmp_path):
    saved = json.loads(plans[0].read_text())
    saved["plan"]["decode"][0]["shares"].pop()
    (path := tmp_path / "plan.json").write_text(json.dumps(saved))
    assert "do not agree" in refusal(qplan("explain", path))
