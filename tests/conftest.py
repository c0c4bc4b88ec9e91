import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Jobs write under the working directory."""
    monkeypatch.chdir(tmp_path)
