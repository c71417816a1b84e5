"""A release has one version number."""

import re
import tomllib

from tests.support.server import ROOT


def test_package_changelog_and_manifest_name_the_same_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    newest = re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    manifest = (ROOT / "docker/kubernetes/statefulset.yaml").read_text()
    assert (newest, re.search(r"image: endturn:(\S+)", manifest)[1]) == (version, version)
