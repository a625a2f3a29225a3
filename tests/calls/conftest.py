from tests.support.site import demo, new_site, site  # noqa: F401
from tests.support.spans import local, new_local  # noqa: F401
