from tests.support.site import new_site, site
from tests.support.spans import local, new_local

__all__ = ["local", "new_local", "new_site", "site"]
