"""Fingerprints must equal those of the TypeScript runtime."""

import json

import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from crux_local.catalog.definitions import Definition, ListedTool, list_fingerprint
from crux_local.catalog.fingerprints import canonical_json, fingerprint

SCHEMA = '{"type":"object","required":["q"],"properties":{"q":{"type":"string"}}}'
VECTORS = {
    "[]": "4f53cda18c2baa0c0354bb5f9a3ecbe5ed12ab4d8e11ba873c2f11161202b945",
    "{}": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a",
    SCHEMA: "f6a7df916a5c0aba8b22d0dde009dcffc865c224d2a63a728c2792e2662b5a1e",
    '{"b":1,"A":2,"a":3,"B":4,"_":5}': "cde0efc07d12684a37af5a5f1703a3794d0d1a9497bed87f61e7c8a480eac31c",
    '{"2":"b","10":"a","1":"c","x":0}': "bd1311224a325a8f0b3e297afeae2af53d345b0b6e514a63fe9a01baefccfed6",
    r'{"\uff21":1,"\ud83d\ude00":2,"\u00e9":3,"z":4}': (
        "0c87c8665ceb88bdf95ea1873f77278aaefbcfaff10a8e1fb52d7ef50ea1181a"
    ),
    "[1.0,1e21,1e20,1e-7,0.000001,-0.0,2.50,9007199254740993]": (
        "530d981acce7c021249fa0388728c8035c2d3d6d7acb2afdd0a4452b313af1fd"
    ),
    r'{"s":"a\"b\\c/\n\u001f\u00e9"}': "a2279fa75c1a592240cd88da2be6b447befd5dc0c4ecd569656e7ec31be8b341",
    r'["\u007f\u2028"]': "a70c153339000edff2f0b392432d5818c0b821452dd9f2db01ecb81d4a34d291",
    r'["\ud800"]': "69119aac5ce42bc93c1667db0454297ffaa342c431efa2dfdf48af101c035106",
}
SCALARS = st.none() | st.booleans() | st.integers(-(10**15), 10**15) | st.text()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.mark.parametrize("text", VECTORS)
def test_vectors(text):
    assert fingerprint(json.loads(text)) == f"sha256:{VECTORS[text]}"


def test_a_list_fingerprint_covers_only_exposed_tools():
    lookup = ListedTool(Definition("lookup", "A title", "Find a customer.", json.loads(SCHEMA)), "crm_lookup")
    hidden = ListedTool(Definition("erase"), "crm_erase", hidden_by="not in allow")
    expected = "sha256:6607df95898890538ee1b0f12c2ffcadf9e65060dc10446cec6549cae5cc357b"
    assert list_fingerprint([lookup, hidden]) == expected


@given(VALUES)
def test_canonical_json_is_rfc_8785(value):
    assert canonical_json(value) == rfc8785.dumps(value)
