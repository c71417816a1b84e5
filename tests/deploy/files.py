"""The deployment files, read as the programs that they are for would read them."""

import re
import shlex
from string import Template

import yaml

from tests.support.server import ROOT

DOCKER = ROOT / "docker"
MANIFESTS = sorted((DOCKER / "kubernetes").glob("*.yaml"))


def load(path):
    return yaml.safe_load(path.read_text())


def load_objects():
    """Return every Kubernetes object, by its kind and name."""
    objects = [each for path in MANIFESTS for each in yaml.safe_load_all(path.read_text())]
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


class Dockerfile:
    def __init__(self, path, target=None):
        """Each stage builds on the one before it, so a target is the file up to the next."""
        self.path = path
        text = path.read_text().replace("\\\n", " ")
        if target:
            text = text[: text.index(f"\nFROM {target}\n")]
        self._instructions = re.findall(r"^([A-Z]+) +(.*)$", text, re.MULTILINE)

    def all(self, instruction):
        return [rest for name, rest in self._instructions if name == instruction]

    def variables(self, instruction):
        """What ENV or ARG sets."""
        words = shlex.split(" ".join(self.all(instruction)))
        return dict(word.split("=", 1) for word in words if "=" in word)

    @property
    def base(self):
        """The image that a build with no arguments starts from."""
        arguments = {}
        for name, value in self.variables("ARG").items():
            arguments[name] = Template(value).substitute(arguments)
        return Template(self.all("FROM")[0].split()[0]).substitute(arguments)

    def copies(self):
        """Each source, with its destination."""
        lines = [line.split() for line in self.all("COPY")]
        return [(source, words[-1]) for words in lines for source in words[:-1]]


IMAGES = {"gpu": Dockerfile(ROOT / "Dockerfile"), "cpu": Dockerfile(DOCKER / "Dockerfile.cpu")}
