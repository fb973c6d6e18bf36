"""`--dump-dir`. After a change that is meant, copy the new files over those in `golden/`."""

import shutil
from pathlib import Path

import building
import torch
from harness import qplan, refusal

GOLDEN = Path(__file__).with_name("golden")
OPTIONS = ["model.pt", "--input", "x=float32[batch:1..4,3,8,8]", "--target", "board.yaml", "--split", "a,b"]


def test_each_pass_leaves_its_graph_as_text():
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)
    torch.save(nn.Sequential(*layers).eval(), "model.pt")
    for dump in ([], ["--dump-dir", "dump"]):  # the cache must not stand in for the passes
        assert qplan("compile", *OPTIONS, "--weights", "int8", *dump).exit_code == 0
    found = {path.name.partition("-")[2]: path.read_text() for path in Path("dump").glob("*.txt")}
    golden = {path.name: path.read_text() for path in GOLDEN.iterdir()}
    assert len(golden) == 4 and golden == {name: found[name] for name in golden}
    assert "batch_norm" in found["trace.txt"] and "batch_norm." not in found["fold_batch_norm.txt"]
    assert len(Path("dump/seconds.tsv").read_text().splitlines()) == len(found)

    shutil.copy("board.yaml", "dump/99-mine.txt")
    assert qplan("plan", *OPTIONS, "--dump-dir", "dump").exit_code == 0
    assert sorted(Path("dump").glob("*.txt"))[-2].name.endswith("find_layers.txt")
    assert Path("dump/99-mine.txt").read_text() == building.BOARD
    assert "give --dump-dir another folder" in refusal(qplan("plan", *OPTIONS, "--dump-dir", "model.pt"))
