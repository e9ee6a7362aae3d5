import pytest

from tests.support.marks import needs_x64
from tests.support.workloads import Workloads


@pytest.fixture(autouse=True)
def only_on_x64():
    if needs_x64.args[0]:
        pytest.skip(needs_x64.kwargs["reason"])


@pytest.fixture
def work(child):
    return Workloads(child)
