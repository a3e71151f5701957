import os

import pytest

from executor import Client
from tests.support import Server, start_server


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def server():
    """One server with default settings. EXECUTOR_TEST_ADDRESS names one that runs already."""
    if address := os.environ.get("EXECUTOR_TEST_ADDRESS"):
        yield Server(address)
        return
    preload = os.environ.get("EXECUTOR_PRELOAD", "full")
    with start_server("--preload", preload) as started:
        started.wait_for_templates(preload)
        yield started


@pytest.fixture
def api(server):
    return server.api


@pytest.fixture
def api_session(api):
    with api.session() as started:
        yield started


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture
def session(client):
    with client.session() as started:
        yield started
