from pair import close_shared_pair


def pytest_sessionfinish():
    """Not a fixture, which a forked test would tear down, and so wait for its parent's ranks."""
    close_shared_pair()
