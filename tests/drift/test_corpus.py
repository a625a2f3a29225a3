"""Releases of real servers, against model-labelled verdicts."""

import json

from jsonschema import Draft7Validator, Draft202012Validator

from crux_local.catalog.diff.tools import diff_lists
from crux_local.project.saved_listings import read_listings
from tests.support.corpus import CORPUS, needs_corpus

LISTS = CORPUS / "tool-lists"


@needs_corpus
def test_every_labelled_verdict_is_reached():
    witnesses = 0
    for pair in json.loads((LISTS / "truth.json").read_text())["pairs"]:
        sides = read_listings(*(LISTS / pair["server"] / f"{pair[end]}.json" for end in ("from", "to")), None)
        diff = diff_lists(*sides)
        assert (set(diff.added), set(diff.removed)) == (set(pair["added"]), set(pair["removed"]))
        assert diff.changed.keys() <= pair["changed"].keys()
        for name, label in pair["changed"].items():
            verdict = diff.changed[name].input if name in diff.changed else "cosmetic"
            assert verdict == (label["declaredVerdict"] or "compatible"), (pair["server"], name)
            if verdict == "breaking":
                witnesses += 1
                schemas = [tool.input_schema for side in sides for tool in side if tool.name == name]
                for validator in (Draft7Validator, Draft202012Validator):
                    assert [validator(each).is_valid(diff.changed[name].witness) for each in schemas] == [True, False]
    assert witnesses == 8
