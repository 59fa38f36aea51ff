"""The server's settings, declared once: each is a flag of `pcir serve` and a `PCIR_*` variable.

`pcir --help` reads the declarations, so heavy imports wait until a method needs them.
"""

# ruff: noqa: RUF009 - `_flag` makes a dataclass field.

import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Ge, Gt, Interval, MinLen

T = TypeVar("T")

MIB = 2**20
LogFormat = Literal["auto", "json", "text"]
Count = Annotated[int, Gt(0)]
Amount = Annotated[float, Gt(0)]

_ACCESS, _LIMITS, _JOBS = "Access and logs", "Limits", "Jobs"
_MAX_DEFAULT_WORKERS = 4
# NAME:VERSION in BentoML's model store, or the alias under which a Bento carries its model.
_MODEL_TAG = re.compile(r"[a-z0-9][a-z0-9._-]*:[a-z0-9._-]+|bundle")


def _flag(default: T, meaning: str, group: str | None = None) -> T:
    return field(default=default, metadata={"help": meaning, "group": group})


def _default_state() -> str:
    from platformdirs import user_state_dir

    return user_state_dir("pcir")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that can be set on a server. `Settings.of` reads and validates it."""

    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    bundle: str = _flag("bundle", "A folder that `pcir train` wrote, or a BentoML model tag.")
    host: str = _flag("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Interval(ge=1, le=65535)] = _flag(3000, "The port to listen on.")
    workers: Count | None = _flag(
        None, "Processes, each with the model. Default: one for two cores, up to 4."
    )
    threads: Count | None = _flag(None, "CPU threads a batch. Default: half of a worker's cores.")
    runtime: str = _flag("auto", "auto, cpu, cuda or tensorrt.")
    state: Annotated[str, MinLen(1)] = field(
        default_factory=_default_state,
        repr=False,
        metadata={"help": "A folder or a postgresql:// URL. Default: your state folder."},
    )
    false_alarm_rate: Annotated[float, Interval(gt=0, lt=1)] | None = _flag(
        None, "The share of normal patches to flag. Default: the bundle's."
    )
    shadow: str | None = _flag(None, "A candidate bundle or tag, to compare on live traffic.")
    shadow_share: Annotated[float, Interval(gt=0, le=1)] = _flag(
        0.1, "The share of tissue patches that the shadow scores."
    )

    # Secrets have no flag, as any user of the machine can read a command line.
    api_keys: str | None = field(default=None, repr=False)
    slide_key: str | None = field(default=None, repr=False)
    api_key_file: Path | None = _flag(None, "API keys, one a line. Or set PCIR_API_KEYS.", _ACCESS)
    allow_unauthenticated: bool = _flag(False, "Answer other machines without an API key.", _ACCESS)
    allowed_hosts: tuple[str, ...] = _flag(
        (), "Further names of a keyless server, such as a proxy's, between commas.", _ACCESS
    )
    tls_cert: Path | None = _flag(None, "A PEM certificate, for HTTPS.", _ACCESS)
    tls_key: Path | None = _flag(None, "Its private key, if in another file.", _ACCESS)
    log_format: LogFormat = _flag("auto", "json or text; auto is text on a terminal.", _ACCESS)
    audit_log: Path | None = _flag(None, "A file that gets a line for each result.", _ACCESS)
    keep_slide_ids: bool = _flag(False, "Store slide ids as given, not hashed.", _ACCESS)

    max_request_mib: Amount = _flag(64, "The size of a request's body, unpacked.", _LIMITS)
    max_request_patches: Count = _flag(1024, "Patches in a request.", _LIMITS)
    max_request_megapixels: Amount = _flag(128, "Pixels of a request's patches together.", _LIMITS)
    max_side: Count = _flag(4096, "A patch's width and height, in pixels.", _LIMITS)
    max_sites: Count = _flag(256, "Sites monitored for drift.", _LIMITS)
    max_queue_mib: Amount | None = _flag(
        None, "Bodies that a worker queues before a 429. Default: 80; 256 on a GPU.", _LIMITS
    )
    max_queue_patches: Count | None = _flag(
        None, "Patches that a worker queues before a 429. Default: 1280; 8192 on a GPU.", _LIMITS
    )
    max_queue_requests: Count | None = _flag(
        None, "Requests that a worker queues before a 429. Default: 128; 512 on a GPU.", _LIMITS
    )
    max_upload_seconds: Amount = _flag(60, "Time for a body to arrive.", _LIMITS)
    max_stall_seconds: Amount = _flag(10, "Time for headers, and for a pause in a body.", _LIMITS)

    job_folder: Path | None = _flag(
        None, "For uploads and results; replicas share it. Default: in --state.", _JOBS
    )
    job_roots: tuple[Path, ...] = _flag((), "Folders that jobs may read, between commas.", _JOBS)
    job_lease_seconds: Annotated[float, Ge(2)] = _flag(
        20, "Time until a dead worker's job goes to another.", _JOBS
    )
    keep_pixels_hours: Annotated[float, Ge(0)] = _flag(
        0, "Hours to keep an ended job's uploaded slides, for the console to show.", _JOBS
    )
    max_jobs: Count = _flag(16, "Jobs queued or running.", _JOBS)
    max_ended_jobs: Count = _flag(100, "Jobs kept after they end.", _JOBS)
    max_job_mib: Amount = _flag(4096, "The size of an archive, packed or unpacked.", _JOBS)
    max_job_files: Count = _flag(100_000, "Files in an archive.", _JOBS)

    @classmethod
    def of(cls, **options: Any) -> "Settings":
        """Take the options that are not None, then the environment, then the defaults."""
        from pydantic import TypeAdapter, ValidationError

        from pcir.errors import InputError

        if unknown := sorted(options.keys() - {setting.name for setting in fields(cls)}):
            raise InputError(f"{unknown[0]} is not a setting. `pcir serve --help` lists them.")
        given = {}
        for setting in fields(cls):
            value = options.get(setting.name)
            if value is None:
                value = os.environ.get(variable(setting.name)) or None
            if isinstance(value, str) and setting.default == ():
                value = tuple(filter(None, map(str.strip, value.split(","))))
            if value is not None:
                given[setting.name] = value
        try:
            return _with_absolute_paths(TypeAdapter(cls).validate_python(given))
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            raise InputError(
                f"{flag(name)} ({variable(name)}) is {fault['input']}. {fault['msg']}."
            ) from None

    @property
    def max_request_bytes(self) -> int:
        """`max_request_mib` in bytes."""
        return int(self.max_request_mib * MIB)

    @property
    def max_job_bytes(self) -> int:
        """`max_job_mib` in bytes."""
        return int(self.max_job_mib * MIB)

    @property
    def worker_count(self) -> int:
        """The workers to start. One's Python fills about two cores, long before it fills a GPU."""
        from pcir.parallel import available_cores

        return self.workers or max(1, min(_MAX_DEFAULT_WORKERS, available_cores() // 2))

    @property
    def thread_count(self) -> int:
        """The CPU threads that score one batch."""
        from pcir.parallel import INFERENCE_THREADS, available_cores

        return self.threads or max(1, available_cores() // self.worker_count // INFERENCE_THREADS)

    @property
    def job_files(self) -> Path | None:
        """The folder for jobs. Replicas need one that they share, which cannot be guessed."""
        return self.job_folder or (None if "://" in self.state else Path(self.state, "jobs"))

    def environment(self) -> dict[str, str]:
        """Give the variables from which a worker process reads these same settings."""
        return {variable(name): _as_text(value) for name, value in vars(self).items()}


def flag(name: str) -> str:
    """Spell a setting as an option of `pcir serve`."""
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    """Spell a setting as an environment variable."""
    return f"PCIR_{name.upper()}"


def _with_absolute_paths(given: Settings) -> Settings:
    """Make paths independent of the working folder, which BentoML changes."""
    paths: dict[str, Any] = {
        name: _absolute(value) for name, value in vars(given).items() if isinstance(value, Path)
    }
    return replace(
        given,
        **paths,
        bundle=_folder_or_tag(given.bundle),
        shadow=given.shadow and _folder_or_tag(given.shadow),
        state=given.state if "://" in given.state else str(_absolute(given.state)),
        job_roots=tuple(map(_absolute, given.job_roots)),
    )


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()  # Links stay, as they may be pointed elsewhere.


def _folder_or_tag(bundle: str) -> str:
    is_tag = _MODEL_TAG.fullmatch(bundle) and not Path(bundle).exists()
    return bundle if is_tag else str(_absolute(bundle))


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value)
