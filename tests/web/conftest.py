from tests.support.local import local, new_local  # noqa: F401
from tests.support.site import demo, new_site, site  # noqa: F401
