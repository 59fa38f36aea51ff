"""MkDocs hooks: the pages that are made from the README, CONTRIBUTING and the code."""

import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]

PYTHON_REFERENCE = """# Python reference

::: pcir

::: pcir.client
    options:
      members: [ServedResults, Job, TableFile, ServerError]

::: pcir_training

::: pcir_serving
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the generated pages to the site."""
    pages = {
        "index.md": _from_root("README.md"),
        "contributing.md": _from_root("CONTRIBUTING.md"),
        "reference/python.md": PYTHON_REFERENCE,
        "reference/cli.md": _command_reference(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def _from_root(name: str) -> str:
    """Read a page whose links start from the repository's root, and start them from docs/."""
    text = (ROOT / name).read_text().replace("](CONTRIBUTING.md", "](docs/contributing.md")
    text = re.sub(r"\[([^]]+)\]\((?!docs/|#)[^)]+\)", r"\1", text)
    return text.replace("](docs/", "](")


def _command_reference() -> str:
    """Give every command's own `--help`."""

    def help_of(*command: str) -> str:
        arguments = [sys.executable, "-m", "pcir_cli", *command, "--help"]
        return subprocess.check_output(arguments, text=True)

    overview = help_of()
    names = re.findall(r"^  (\w+)", overview.partition("Commands:")[2], re.MULTILINE)
    sections = [f"## pcir {name}\n\n```text\n{help_of(name)}```" for name in names]
    return "\n\n".join([f"# Command reference\n\n```text\n{overview}```", *sections])
