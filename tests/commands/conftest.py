from tests.support.site import demo, new_site, site  # noqa: F401
