from pathlib import Path

import building
import pytest
from forks import Forks


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with a model and a target, and an empty build cache that is on."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("board.yaml").write_text(building.BOARD)
    building.save_model()


@pytest.fixture(scope="session")
def forks():
    yield (started := Forks())
    started.close()
