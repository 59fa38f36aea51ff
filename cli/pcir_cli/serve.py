"""`pcir serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _option(name: str, meaning: str) -> Any:
    return typer.Option(envvar=f"PCIR_{name.upper()}", help=meaning)


def serve(
    bundle: Annotated[
        Path,
        typer.Argument(
            envvar="PCIR_BUNDLE", metavar="BUNDLE", help="A folder that `pcir train` wrote."
        ),
    ],
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "The port to listen on.")] = 3000,
    workers: Annotated[int, _option("workers", "Processes, each with the model.")] = 1,
    threads: Annotated[
        int | None, _option("threads", "CPU threads a worker. Default: its share of the cores.")
    ] = None,
    runtime: Annotated[str, _option("runtime", "auto, cpu, cuda or tensorrt.")] = "auto",
    state: Annotated[
        str | None, _option("state", "The folder for drift state. Default: your state folder.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, _option("false_alarm_rate", "Overrides the bundle's.")
    ] = None,
    max_request_mib: Annotated[float, _option("max_request_mib", "A request's body.")] = 64,
    max_request_patches: Annotated[
        int, _option("max_request_patches", "Patches in a request.")
    ] = 1024,
    max_request_megapixels: Annotated[
        float, _option("max_request_megapixels", "A request's patches together.")
    ] = 128,
    max_side: Annotated[int, _option("max_side", "A patch's width and height, in pixels.")] = 4096,
    max_sites: Annotated[int, _option("max_sites", "Sites monitored for drift.")] = 256,
    max_queue_mib: Annotated[
        float, _option("max_queue_mib", "Bodies that a worker holds before it answers 429.")
    ] = 128,
    max_queue_patches: Annotated[
        int, _option("max_queue_patches", "Patches that a worker holds before it answers 429.")
    ] = 2048,
    max_upload_seconds: Annotated[
        float, _option("max_upload_seconds", "Time for a body to arrive.")
    ] = 60,
) -> None:
    """Score patches over REST, and watch each site for drift."""
    options = dict(locals())  # Each parameter is the setting of the same name.

    from pcir_serving import supervisor
    from pcir_serving.settings import Settings

    supervisor.serve(Settings.of(**options))
