import pytest
from hypothesis import HealthCheck, settings

import sparsetable as st

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def threads():
    """st.set_num_threads, undone afterwards."""
    before = st.get_num_threads()
    yield st.set_num_threads
    st.set_num_threads(before)
