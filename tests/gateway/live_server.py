"""`mock_server`, reading its settings afresh for every message, so that a test can change it while it runs."""

import json
import runpy
import sys
from collections import UserDict
from pathlib import Path


class LiveSettings(UserDict):
    def __init__(self, path):
        self._path = Path(path)

    @property
    def data(self):
        return json.loads(self._path.read_text())

    def get(self, key, default=None):
        return self.data.get(key, default)


runpy.run_path(str(Path(__file__).parents[1] / "support/mock_server.py"))["serve"](LiveSettings(sys.argv[1]))
