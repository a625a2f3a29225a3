from tests.support.local import local, new_local

__all__ = ["local", "new_local"]
