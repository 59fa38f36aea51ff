"""MkDocs hooks: the pages that are made from the files at the root and from the code."""

import re
from collections.abc import Iterable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from typer.testing import CliRunner

from pcir_cli.main import app
from pcir_serving.api.app import ROUTES
from pcir_serving.errors import Problem
from pcir_serving.monitoring.metrics import CATALOGUE
from pcir_serving.settings import Settings, flag, variable

ROOT = Path(__file__).parents[1]

PYTHON_REFERENCE = """# Python reference

::: pcir.api
    options:
      members: false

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
        "changelog.md": _from_root("CHANGELOG.md"),
        "reference/python.md": PYTHON_REFERENCE,
        "reference/cli.md": _commands(),
        "reference/routes.md": _routes(),
        "reference/errors.md": _errors(),
        "reference/settings.md": _settings(),
        "reference/metrics.md": _metrics(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def _from_root(name: str) -> str:
    """Read a page whose links start from the repository's root, and start them from docs/."""
    text = (ROOT / name).read_text()
    text = re.sub(r"\]\((CONTRIBUTING|CHANGELOG)", lambda m: f"](docs/{m[1].lower()}", text)
    text = re.sub(r"\[([^]]+)\]\((?!docs/|#)[^)]+\)", r"\1", text)
    return text.replace("](docs/", "](")


def _page(title: str, lead: str, header: str, rows: Iterable[Iterable[object]]) -> str:
    return f"# {title}\n\n{lead}\n\n{_table(header, rows)}"


def _table(header: str, rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", "&#124;") for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    names = header.split(", ")
    return "".join(map(line, [names, ["---"] * len(names), *rows]))


def _code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _commands() -> str:
    """Give every command's own `--help`."""

    def help_of(*command: str) -> str:
        plain = {"COLUMNS": "100", "NO_COLOR": "1"}
        said = CliRunner().invoke(app, [*command, "--help"], env=plain, prog_name="pcir").output
        return "```text\n" + "\n".join(line.rstrip() for line in said.splitlines()) + "\n```"

    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    sections = [f"## pcir {name}\n\n{help_of(name)}" for name in names]
    return "\n\n".join(["# Commands", help_of(), *sections])


def _routes() -> str:
    rows = [
        (f"`{route.method} {route.path}`", _code(route.roles) or "No key", route.description)
        for route in sorted(ROUTES, key=lambda route: route.path)
        if route.description and not route.path.startswith("/console")
    ]
    lead = "A running server gives each route's parameters and answers at `/docs`."
    return _page("Routes", lead, "Route, Roles, What it does", rows)


def _errors() -> str:
    kinds = sorted(Problem.__subclasses__(), key=lambda kind: kind.status)
    lead = "An error is `application/problem+json`. Programs read its `code`, and people `detail`."
    rows = [(kind.status, f"`{kind.code}`", kind.__doc__) for kind in kinds]
    return _page("Error codes", lead, "Status, Code, Meaning", rows)


def _settings() -> str:
    rows = [
        (
            f"`{variable(name)}`",
            f"`{flag(name)}`" if field.json_schema_extra and name != "bundle" else "",
            field.default if isinstance(field.default, str | int | float) else "",
            field.description,
        )
        for name, field in Settings.model_fields.items()
    ]
    lead = "A flag of `pcir serve` overrides its variable. Secrets have no flag."
    return _page("Server settings", lead, "Variable, Flag, Default, Meaning", rows)


def _metrics() -> str:
    rows = sorted((f"`{m.name}`", m.kind, _code(m.labels), m.description) for m in CATALOGUE)
    return _page("Metrics", "`GET /metrics` gives these.", "Metric, Type, Labels, Meaning", rows)
