"""Reads what was recorded from real programs: the spans of instrumentations, and the listings of released servers."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "instrumentations" / "captures"
LISTINGS = Path(__file__).parents[1] / "listings" / "recorded"


@dataclass
class Export:
    body: bytes
    encoding: str


def capture_names():
    """Each is an instrumentation and a scene, such as `logfire/stdio`."""
    return sorted({f"{file.parent.name}/{file.name.partition('.')[0]}" for file in CAPTURES.glob("*/*.gz")})


def exports(capture, with_server=True):
    """What the client exported, and then what its server did."""
    files = sorted(CAPTURES.glob(f"{capture}.*.gz" if with_server else f"{capture}.client.*.gz"))
    assert files, f"there is no capture named {capture}"
    return [
        Export(gzip.decompress(file.read_bytes()), "json" if ".json" in file.suffixes else "protobuf") for file in files
    ]


def released_listings(server):
    """The tools of each recorded release of the server, by version and oldest first."""
    return json.loads(gzip.decompress((LISTINGS / f"{server}.json.gz").read_bytes()))


def released_tools():
    """Every tool of every recorded release."""
    servers = sorted(file.name.removesuffix(".json.gz") for file in LISTINGS.iterdir())
    return [tool for server in servers for tools in released_listings(server).values() for tool in tools]
