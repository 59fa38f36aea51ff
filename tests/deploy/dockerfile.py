"""Reads the Dockerfile, and follows it in a folder that stands for an image's file system."""

import json
import re
import shutil
from string import Template

from uv import find_uv_bin

from tests.deploy.programs import ROOT, run


def steps(target):
    """(keyword, argument) for each instruction of a stage, those that it inherits first."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, argument = line.partition(" ")
        if keyword == "FROM":
            parent, name = argument.split(" AS ")
            stage = stages[name] = [*stages.get(parent, [])]
        elif keyword not in ("", "#"):
            stage.append((keyword, argument))
    return stages[target]


def last(target, keyword):
    return dict(steps(target))[keyword]


def variables(target):
    lines = [argument for keyword, argument in steps(target) if keyword == "ENV"]
    return dict(pair.split("=", 1) for line in lines for pair in line.split())


class Image:
    """A stage's files under `root`, and the environment and folder in which its commands run."""

    def __init__(self, target, root, environment):
        self._target, self._root, self._outside = target, root, environment
        self.environment, self.folder = dict(environment), root
        for keyword, argument in steps(target):
            self._follow(keyword, self._moved(argument))

    def command(self, *keywords):
        """The words of ENTRYPOINT, CMD or HEALTHCHECK, one after the other."""
        arguments = [self._moved(last(self._target, keyword)) for keyword in keywords]
        return [word for text in arguments for word in json.loads(text[text.index("[") :])]

    def _moved(self, text):
        return re.sub(r'(?<![^\s="])/(?=\w)', f"{self._root}/", text)

    def _follow(self, keyword, argument):
        if keyword == "ENV":
            for name, value in (pair.split("=", 1) for pair in argument.split()):
                self.environment[name] = Template(value).substitute(self.environment)
        elif keyword == "WORKDIR":
            self.folder /= argument
            self.folder.mkdir(parents=True, exist_ok=True)
        elif keyword == "RUN" and not argument.startswith("useradd"):  # That would be this host's.
            # uv installs the same packages as pip does, in a tenth of the time.
            command = argument.replace(
                "pip install", f"{find_uv_bin()} pip install --python python"
            )
            run("sh", "-c", command, cwd=self.folder, env=self.environment)
        elif keyword == "COPY" and argument.startswith("--from="):
            stage, source, destination = argument.removeprefix("--from=").split()
            assert source == destination, "a virtual environment cannot be moved"
            shutil.rmtree(Image(stage, self._root, self._outside).folder)  # Its sources stay there.
        elif keyword == "COPY":
            *sources, destination = re.sub(r"^--chmod=\d+", "", argument).split()
            for source in sources:
                self._copy(source, self.folder / destination)

    def _copy(self, source, destination):
        lines = (ROOT / ".dockerignore").read_text().splitlines()
        sent = [ROOT / line[1:] for line in lines if line.startswith("!")]
        paths = [path for path in sent if path.is_relative_to(ROOT / source)]
        assert paths, f".dockerignore keeps {source} from the builder"
        for path in paths:
            if path.is_dir():
                shutil.copytree(path, destination / path.relative_to(ROOT / source))
            else:
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, destination)
