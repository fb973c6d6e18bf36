"""A summary that is read from a file, and written again, loses nothing."""

import json
import tarfile
from pathlib import Path

import pytest

from qplan.data.saved import parse_summary

from .summaries import SHAPES, summary

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("formats/*/plan.json"))
# What a manifest of version 1 holds for its runner.
RUNNERS = "inputs axes outputs decoder stages phases files overlap groups deployment encoder images seal"


def stored(release):
    yield json.loads((release / "plan.json").read_text())
    with tarfile.open(release / "bundles.tar.xz") as archive:
        yield from (json.load(archive.extractfile(m)) for m in archive if m.name.endswith("manifest.json"))


def leaves(value, path=()):
    """Each with its path and its type, since 1 and 1.0 are equal."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, repr(value)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_figure_that_a_release_stored_comes_back(release):
    files = list(stored(release))
    assert len(files) > 1
    for data in files:
        lost = {*leaves(data)} - {*leaves(parse_summary(data).as_dict())}
        assert {path[0] for path, _ in lost} <= {"format", "version", *RUNNERS.split()}


@pytest.mark.parametrize("shape", SHAPES)
def test_writing_and_reading_gives_the_same_value(shape):
    made = summary(**SHAPES[shape])
    assert parse_summary(json.loads(json.dumps(made.as_dict()))) == made
