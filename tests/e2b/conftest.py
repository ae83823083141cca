"""These tests use E2B's real Python SDK. tests/e2e/test_e2b.py starts their server, and runs them with each version."""

import os
import time
from importlib.metadata import version

import pytest
from e2b_code_interpreter import Sandbox

IS_NEWEST = os.environ["SDK_AGE"] == "newest"
# Without these, the SDK would call E2B's own service.
assert os.environ["E2B_DOMAIN"] == "localhost"
assert os.environ["E2B_API_URL"] == os.environ["E2B_SANDBOX_URL"]
assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
assert version("e2b") == os.environ["SDK_VERSION"]


def until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "still waiting after 30 s"
        time.sleep(0.02)
    return value


@pytest.fixture(scope="module")
def box():
    with Sandbox.create(envs={"FROM_CREATE": "1"}) as sandbox:
        yield sandbox
