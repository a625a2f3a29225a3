from tests.support.released import _installed


def npm_packages(name, *packages):
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=0"]
    return _installed(name, ["npm", "install", *options, *packages, "--prefix"])
