from tests.gateway.conftest import project
from tests.support.spans import local, new_local

__all__ = ["local", "new_local", "project"]
