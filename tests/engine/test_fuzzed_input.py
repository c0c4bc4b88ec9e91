"""Whatever a job or a --set holds, the answer is a plan or a SpecError."""

import contextlib

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedctl
from support import DIGITS_JOB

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


@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(PATHS, VALUES, min_size=1, max_size=2))
def test_any_setting(changes):
    with contextlib.suppress(fedctl.SpecError):
        plan = fedctl.make_plan(DIGITS_JOB, changes)
        plan.close()
        assert len(plan.workload.names) >= 1


@settings(derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.text())
def test_any_text_after_set(text):
    with contextlib.suppress(fedctl.SpecError):
        assert list(fedctl.parse_settings([text])) == [text.partition("=")[0]]
