import pytest
from pair import close_shared_pair


@pytest.fixture(scope="session", autouse=True)
def _ranks_end_with_the_session():
    yield
    close_shared_pair()
