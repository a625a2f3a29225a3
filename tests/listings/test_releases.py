"""The changes between releases of real servers. `python -m tests.listings.recording` records their listings again."""

import json
from itertools import pairwise

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator, Draft202012Validator

from crux_local.cli import main
from tests.support.examples import example
from tests.support.recordings import released_listings

# The tools whose arguments each release broke. These are model-labelled, and `jsonschema` confirms each below.
BROKEN = {
    "context7": {"1.0.33": ["get-library-docs"], "2.1.0": ["resolve-library-id"]},
    "everything": {},
    "filesystem": {"2025.11.25": ["read_multiple_files"]},
    "memory": {},
    "notion": {"2.0.0": ["API-patch-block-children", "API-post-search"], "2.2.1": ["API-move-page", "API-post-page"]},
    "playwright": {"0.0.64": ["browser_console_messages", "browser_network_requests", "browser_take_screenshot"]},
    "sequential-thinking": {"2025.11.25": ["sequentialthinking"]},
}


@pytest.mark.parametrize("server", BROKEN)
def test_each_break_has_a_witness_and_nothing_else_is_an_alarm(tmp_path, server):
    listings = released_listings(server)
    assert len(listings) >= 2
    for before, version in pairwise(listings):
        diff = run_diff(tmp_path, listings[before], listings[version])
        old, new = ({tool["name"]: tool["inputSchema"] for tool in listings[each]} for each in (before, version))
        assert set(diff["added"]) == new.keys() - old.keys()
        assert set(diff["removed"]) == old.keys() - new.keys()

        broken = BROKEN[server].get(version, [])
        for name in broken:
            change = diff["changed"][name]
            assert change["input"] == "breaking"
            for validator in (Draft7Validator, Draft202012Validator):
                assert validator(old[name]).is_valid(change["witness"])
                assert not validator(new[name]).is_valid(change["witness"])
        for name in (old.keys() & new.keys()) - set(broken):
            compatibility = diff["changed"].get(name, {"input": "cosmetic"})["input"]
            assert compatibility in (["cosmetic"] if old[name] == new[name] else ["cosmetic", "compatible"]), name
            Draft7Validator(new[name]).validate(example(old[name] | {"type": "object"}, old[name]))


def run_diff(folder, old, new):
    (folder / "old.json").write_text(json.dumps(old))
    (folder / "new.json").write_text(json.dumps(new))
    arguments = ["diff", str(folder / "old.json"), str(folder / "new.json"), "--json"]
    return json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
