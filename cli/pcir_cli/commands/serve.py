"""`pcir serve`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(name: str, meaning: str, panel: str | None = None) -> Any:
    flag = f"--{name.replace('_', '-')}"
    return typer.Option(flag, envvar=f"PCIR_{name.upper()}", help=meaning, rich_help_panel=panel)


_access = partial(_option, panel="Access and logs")
_limit = partial(_option, panel="Limits")
_jobs = partial(_option, panel="Jobs")


def serve(
    bundle: Annotated[
        Path,
        typer.Argument(
            envvar="PCIR_BUNDLE", metavar="BUNDLE", help="A folder that `pcir train` wrote."
        ),
    ],
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "The port to listen on.")] = 3000,
    workers: Annotated[
        int | None,
        _option("workers", "Processes, each with the model. Default: one for two cores, up to 4."),
    ] = None,
    threads: Annotated[
        int | None, _option("threads", "CPU threads a batch. Default: half of a worker's cores.")
    ] = None,
    runtime: Annotated[str, _option("runtime", "auto, cpu, cuda or tensorrt.")] = "auto",
    state: Annotated[
        str | None, _option("state", "A folder or a postgresql:// URL. Default: your state folder.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, _option("false_alarm_rate", "Overrides the bundle's.")
    ] = None,
    api_key_file: Annotated[
        Path | None, _access("api_key_file", "API keys, one a line. Or set PCIR_API_KEYS.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, _access("allow_unauthenticated", "Answer other machines without an API key.")
    ] = False,
    tls_cert: Annotated[Path | None, _access("tls_cert", "A PEM certificate, for HTTPS.")] = None,
    tls_key: Annotated[Path | None, _access("tls_key", "Its key, if in another file.")] = None,
    log_format: Annotated[
        str, _access("log_format", "json or text; auto is text on a terminal.")
    ] = "auto",
    audit_log: Annotated[
        Path | None, _access("audit_log", "A file that gets a line for each result.")
    ] = None,
    max_request_mib: Annotated[float, _limit("max_request_mib", "A request's body.")] = 64,
    max_request_patches: Annotated[
        int, _limit("max_request_patches", "Patches in a request.")
    ] = 1024,
    max_request_megapixels: Annotated[
        float, _limit("max_request_megapixels", "A request's patches together.")
    ] = 128,
    max_side: Annotated[int, _limit("max_side", "A patch's width and height, in pixels.")] = 4096,
    max_sites: Annotated[int, _limit("max_sites", "Sites monitored for drift.")] = 256,
    max_queue_mib: Annotated[
        float, _limit("max_queue_mib", "Bodies that a worker holds before it answers 429.")
    ] = 80,
    max_queue_patches: Annotated[
        int, _limit("max_queue_patches", "Patches that a worker holds before it answers 429.")
    ] = 1280,
    max_queue_requests: Annotated[
        int, _limit("max_queue_requests", "Requests that a worker holds before it answers 429.")
    ] = 128,
    max_upload_seconds: Annotated[
        float, _limit("max_upload_seconds", "Time for a body to arrive.")
    ] = 60,
    max_stall_seconds: Annotated[
        float, _limit("max_stall_seconds", "Time for headers to arrive, and a pause in a body.")
    ] = 10,
    job_folder: Annotated[
        Path | None,
        _jobs("job_folder", "For uploads and results; replicas share it. Default: in --state."),
    ] = None,
    job_roots: Annotated[
        str | None, _jobs("job_roots", "Folders that jobs may read, between commas.")
    ] = None,
    job_lease_seconds: Annotated[
        float, _jobs("job_lease_seconds", "Until a dead worker's job goes to another.")
    ] = 20,
    max_jobs: Annotated[int, _jobs("max_jobs", "Jobs queued or running.")] = 16,
    max_ended_jobs: Annotated[int, _jobs("max_ended_jobs", "Jobs kept after they end.")] = 100,
    max_job_mib: Annotated[float, _jobs("max_job_mib", "An archive, packed or unpacked.")] = 4096,
    max_job_files: Annotated[int, _jobs("max_job_files", "An archive's members.")] = 100_000,
) -> None:
    """Score patches over REST, and watch each site for drift."""
    options = dict(locals())  # Each parameter is the setting of the same name.

    from pcir_serving import server
    from pcir_serving.settings import Settings

    server.serve(Settings.of(**options))
