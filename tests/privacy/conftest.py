from tests.gateway.conftest import project
from tests.support.local import local, new_local
from tests.support.site import new_site, site

__all__ = ["local", "new_local", "new_site", "project", "site"]
