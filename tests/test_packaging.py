import shutil
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.support.site import Site


def test_a_wheel_serves_the_demo_outside_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    (tmp_path / "installed/crux_local/static/mark.txt").write_text("from the wheel")
    with Site(tmp_path / "elsewhere", "--demo", env={"PYTHONPATH": str(tmp_path / "installed")}) as site:
        assert site.page("/static/mark.txt") == "from the wheel"
        assert "could not connect" in site.page("/")
        assert site.page("/static/vendor/htmx.min.js") and site.page("/static/vendor/htmx.LICENSE")
