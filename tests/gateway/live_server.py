"""`mock_server`, reading its settings afresh for every message, so that a test can change it while it runs."""

import json
import runpy
import sys
import time
from collections import UserDict
from pathlib import Path


class LiveSettings(UserDict):
    def __init__(self, path):
        self._path = Path(path)

    @property
    def data(self):
        while not (text := self._path.read_text()):  # it is being rewritten
            time.sleep(0.001)
        return json.loads(text)

    def get(self, key, default=None):
        return self.data.get(key, default)


runpy.run_path(str(Path(__file__).parents[1] / "support/mock_server.py"))["serve"](LiveSettings(sys.argv[1]))
