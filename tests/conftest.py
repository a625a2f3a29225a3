import gc

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The test modules import several large SDKs, and the garbage collector would walk them again and again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_state_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CRUX_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def anyio_backend():
    return "asyncio"
