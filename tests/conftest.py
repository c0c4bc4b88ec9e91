import signal

import pytest

# A shell starts background jobs with Ctrl-C ignored, which the tests of Ctrl-C and their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Jobs write under the working directory."""
    monkeypatch.chdir(tmp_path)
