"""Whatever a job, a --set or a data file holds, the answer is a result or a SpecError, in little time and memory."""

import contextlib
import gzip
import io
import math
import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import fedctl
from fedctl_plugins.data.arrays import arrays
from fedctl_plugins.data.idx import idx
from support import DIGITS_JOB

pytestmark = pytest.mark.timeout(60)
fuzz = settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)


@pytest.fixture(autouse=True)
def within_a_gigabyte():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


WORDS = st.sampled_from(
    "type workflow clients count names config site-1 data model trainer executor evaluate stop best metric base seed "  # noqa: SIM905
    "filters plugins partition optimizer lr path weights sizes reply_delay sampler offline fedavg fedasync idx mlp 0 1 "
    "num_clients staleness $python a:b".split()
) | st.text(max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
PATHS = st.lists(WORDS, min_size=1, max_size=4).map(".".join)


@fuzz
@given(st.dictionaries(PATHS, VALUES, min_size=1, max_size=2))
def test_any_setting(changes):
    with contextlib.suppress(fedctl.SpecError):
        plan = fedctl.make_plan(DIGITS_JOB, changes)
        plan.close()
        assert len(plan.workload.names) >= 1


@fuzz
@given(PATHS, st.text() | st.text('[]{}",:-.e019 ', max_size=12) | st.sampled_from(["[" * 10**5, "9" * 5000]))
def test_any_text_after_set(path, text):
    with contextlib.suppress(fedctl.SpecError):
        changes = fedctl.parse_settings([f"{path}={text}"])
        assert len(changes) == 1
        fedctl.make_plan(DIGITS_JOB, changes).close()


def damaged(content, at, junk):
    at %= len(content)
    return content[:at] + junk + content[at + len(junk) :]


def read_idx(shape, content, pack=lambda labels: labels):
    Path("train-images-idx3-ubyte").write_bytes(struct.pack(">I3I", 0x803, *shape) + content)
    Path("train-labels-idx1-ubyte.gz").write_bytes(pack(gzip.compress(struct.pack(">II2B", 0x801, 2, 7, 3), mtime=0)))
    return idx(Path())[0].tensors


@fuzz
@given(st.tuples(*[st.integers(0, 3) | st.integers(0, 2**32 - 1)] * 3), st.binary(max_size=12))
@example((0, 2**32 - 1, 2**32 - 1), b"")
@example((2, 2**15, 2**15), b"")
@example((2, 1, 1), b"ab")
def test_any_idx_header_is_read_rightly_or_refused(shape, content):
    try:
        images, _ = read_idx(shape, content)
    except fedctl.SpecError:
        assert shape[0] != 2 or not content or math.prod(shape) != len(content)
    else:
        assert images.shape == (2, 1, *shape[1:])
        assert images.mul(255).round().flatten().tolist() == list(content) != []


@fuzz
@given(st.integers(0, 40), st.binary(max_size=3))
def test_a_damaged_idx_archive_is_read_rightly_or_refused(at, junk):
    try:
        _, labels = read_idx((2, 1, 1), b"ab", lambda packed: damaged(packed, at, junk))
    except fedctl.SpecError as error:
        assert "train-labels" in str(error)
    else:
        assert labels.tolist() == [7, 3]


ARRAYS = {"x": np.arange(8.0).reshape(4, 2), "y": np.arange(4), "who": np.ones(4, np.int8)}


@fuzz
@given(st.sampled_from(["archive", "member", "safetensors"]), st.integers(0, 999), st.binary(min_size=1, max_size=2))
def test_damaged_arrays_are_read_or_refused(place, at, junk):
    path = Path("a.safetensors" if place == "safetensors" else "a.npz")
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in ARRAYS.items():
            np.save(member := io.BytesIO(), array)
            content = damaged(member.getvalue(), at % 70, junk) if place == "member" else member.getvalue()
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content)
    content = safetensors.numpy.save(ARRAYS) if place == "safetensors" else packed.getvalue()
    path.write_bytes(content if place == "member" else damaged(content, at, junk))
    try:
        train = arrays(path, split_by="who")["train"]
    except fedctl.SpecError as error:
        assert path.name in str(error)
    else:
        assert place != "archive" or train["1"].tensors[0].tolist() == ARRAYS["x"].tolist()
