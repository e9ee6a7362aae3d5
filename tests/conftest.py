import os
import platform
import secrets
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from memscope_mcp.backends import native_host
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.settings import Settings
from tests.support.child import EXE, TARGET, Child, built_for, copy_as
from tests.support.client import Server
from tests.support.marks import OLD_KERNEL
from tests.support.mono import server_with_mono
from tests.support.raw import RawServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# `dev.py test` runs this suite once on each platform, so each folder has its run.
collect_ignore = ["linux" if sys.platform == "win32" else "windows"]


def pytest_sessionstart():
    if not TARGET.exists():
        pytest.exit("The test programs are not built. Run: python dev.py test", returncode=1)


def pytest_collection_modifyitems(config, items):
    """`dev.py test` gives every other file to each of two Wine runs."""
    if half := os.environ.get("MEMSCOPE_TEST_HALF"):
        own = set(sorted({item.path for item in items})[int(half) - 1 :: 2])
        config.hook.pytest_deselected(items=[item for item in items if item.path not in own])
        items[:] = [item for item in items if item.path in own]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and platform.machine() in ("x86_64", "AMD64") and OLD_KERNEL not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"No test may be skipped on x86-64: {report.longrepr}"
    return report


@pytest.fixture
def bits():
    """The width of the test's children. `marks.both_widths` runs a test with each."""
    return 64


@pytest.fixture
def child(bits):
    with Child(built_for(bits, TARGET), bits=bits) as child:
        yield child


@pytest.fixture
def spawn(tmp_path, bits):
    """Starts the target under a name, or a relative path, of the test's choosing."""
    with ExitStack() as stack:

        def spawn(name):
            path = tmp_path / f"{name}{EXE}"
            return stack.enter_context(
                Child(path if path.exists() else copy_as(built_for(bits, TARGET), path), bits=bits)
            )

        yield spawn


@pytest.fixture
def unique():
    """A name that no other process has."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def host():
    return native_host()


@pytest.fixture
def session(host):
    session = DebugSession(host, Settings())
    yield session
    session.detach()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="session")
def mono(tmp_path_factory):
    """A shared server that has the mono plugin."""
    with server_with_mono(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    with RawServer(tmp_path_factory.mktemp("home")) as server:
        yield server


def remove_projects(folder, homes="."):
    for path in folder.glob(f"{homes}/scripts/*/project.toml"):
        path.unlink()


@pytest.fixture(scope="module", autouse=True)
def no_earlier_projects(tmp_path_factory):
    """Names and declared types outlast an attachment, so the shared servers would pass them on."""
    remove_projects(tmp_path_factory.getbasetemp(), "home*")


@pytest.fixture
def server(shared_server, child):
    """The shared server, attached to this test's child, with an empty project."""
    remove_projects(shared_server.home)
    shared_server.ok("attach", pid=child.pid)
    return shared_server
