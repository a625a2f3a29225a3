"""What each part is given: a scale, scratch folders, and the large installation, which is built only once."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.timing import wait_for_search_index
from tests.support.site import Site


@dataclass
class Bench:
    scratch: Path
    scale: float
    # A project whose database holds `large_installation`. `million` leaves its own here for the later parts.
    large_project: Path | None = None

    def scaled(self, number: int, at_least: int = 1) -> int:
        return max(at_least, round(number * self.scale))

    def new_folder(self) -> Path:
        """An empty project, which is deleted when the benchmarks end."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / ".git").mkdir()
        return folder

    @property
    def large_installation(self) -> Installation:
        return Installation(servers=self.scaled(200, at_least=10), runs=self.scaled(104_000, at_least=500))

    def new_project(self, installation: Installation) -> Path:
        folder = self.new_folder()
        with Site(folder) as site:
            installation.send_to(site)
            wait_for_search_index(site)
        return folder

    def copy_large_project(self) -> Path:
        """Each part changes its own copy, so that its figures do not depend on which parts ran before it."""
        if self.large_project is None:
            self.large_project = self.new_project(self.large_installation)
        copy = self.new_folder()
        shutil.copytree(self.large_project / ".crux", copy / ".crux")
        os.sync()  # Otherwise the copy would be written to disk while something is timed.
        return copy
