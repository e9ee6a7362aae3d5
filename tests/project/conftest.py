import pytest

from tests.support.client import Server


@pytest.fixture(scope="package")
def other_server(shared_server):
    """A second server with the same data folder."""
    with Server(shared_server.home) as server:
        yield server
