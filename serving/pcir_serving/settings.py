"""The server's settings, declared once: each is a flag of `pcir serve` and a `PCIR_*` variable."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_state_dir
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic import NonNegativeFloat as Duration
from pydantic import PositiveFloat as Amount
from pydantic import PositiveInt as Count
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from pcir.bundle.store import is_tag
from pcir.errors import InputError
from pcir.parallel import INFERENCE_THREADS, available_cores

MIB = 2**20
_ACCESS, _LIMITS, _JOBS = "Access and logs", "Limits", "Jobs"
_MAX_DEFAULT_WORKERS = 4


def _flag(default: Any, description: str, group: str | None = None, **rules: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **rules)


def _absolute(path: str | Path) -> Path:
    """BentoML changes the working folder. Links stay, as they may be pointed elsewhere."""
    return Path(path).expanduser().absolute()


def _split(given: Any) -> Any:
    return [*filter(None, map(str.strip, given.split(",")))] if isinstance(given, str) else given


LogFormat = Literal["auto", "json", "text"]
_Path = Annotated[Path, AfterValidator(_absolute)]
_Bundle = Annotated[str, AfterValidator(lambda it: it if is_tag(it) else str(_absolute(it)))]
_State = Annotated[str, AfterValidator(lambda it: it if "://" in it else str(_absolute(it)))]
_Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
_Paths = Annotated[tuple[_Path, ...], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    """Everything that can be set on a server."""

    model_config = SettingsConfigDict(
        env_prefix="PCIR_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    bundle: _Bundle = _flag("bundle", "A bundle's folder, or its tag or revision in the store.")
    host: str = _flag("127.0.0.1", "The address to listen on.")
    port: int = _flag(3000, "The port to listen on.", ge=1, le=65535)
    workers: Count | None = _flag(
        None, "Processes, each with the model. Default: one for two cores, up to 4."
    )
    threads: Count | None = _flag(None, "CPU threads a batch. Default: half of a worker's cores.")
    runtime: str = _flag("auto", "auto, cpu, cuda or tensorrt.")
    state: _State = Field(
        default_factory=lambda: user_state_dir("pcir"),
        description="A local folder or a postgresql:// URL. Default: ~/.local/state/pcir.",
        json_schema_extra={"group": None},
        min_length=1,
        repr=False,
    )
    false_alarm_rate: float | None = _flag(
        None, "The false-positive rate by patch. Default: the bundle's.", gt=0, lt=1
    )
    shadow: _Bundle | None = _flag(None, "A candidate bundle or tag, to compare on live traffic.")
    shadow_share: float = _flag(0.1, "The share of tissue that the shadow scores.", gt=0, le=1)
    force: bool = _flag(False, "Start even with a model that is no better than chance.")

    # Secrets have no flag, as any user of the machine can read a command line.
    api_keys: str | None = Field(None, description="API keys, between commas.", repr=False)
    slide_key: str | None = Field(None, description="The secret that hashes slide ids.", repr=False)
    api_key_file: _Path | None = _flag(
        None, "A key a line, then optionally role=ROLE and name=NAME.", _ACCESS
    )
    allow_unauthenticated: bool = _flag(False, "Answer other machines without an API key.", _ACCESS)
    allowed_hosts: _Names = _flag(
        (), "Further names of a keyless server, such as a proxy's, between commas.", _ACCESS
    )
    tls_cert: _Path | None = _flag(None, "A PEM certificate, for HTTPS.", _ACCESS)
    tls_key: _Path | None = _flag(None, "Its private key, if in another file.", _ACCESS)
    log_format: LogFormat = _flag("auto", "json or text; auto is text on a terminal.", _ACCESS)
    audit_log: _Path | None = _flag(None, "A file with a line for each verdict or action.", _ACCESS)
    keep_slide_ids: bool = _flag(False, "Store slide ids in drift as given, not hashed.", _ACCESS)

    max_request_mib: Amount = _flag(64, "The size of a request's body, unpacked.", _LIMITS)
    max_request_patches: Count = _flag(1024, "Patches in a request.", _LIMITS)
    max_request_megapixels: Amount = _flag(128, "Pixels of a request's patches together.", _LIMITS)
    max_side: Count = _flag(4096, "A patch's width and height, in pixels.", _LIMITS)
    max_sites: Count = _flag(256, "Sites monitored for drift, beside the bundle's own.", _LIMITS)
    max_queue_mib: Amount | None = _flag(
        None, "Bodies that a worker queues before a 429. Default: 80; 256 on a GPU.", _LIMITS
    )
    max_queue_patches: Count | None = _flag(
        None, "Patches that a worker queues before a 429. Default: 1280; 8192 on a GPU.", _LIMITS
    )
    max_queue_requests: Count | None = _flag(
        None, "Requests that a worker queues before a 429. Default: 128; 512 on a GPU.", _LIMITS
    )
    max_upload_seconds: Amount = _flag(60, "Time for each --max-request-mib of a body.", _LIMITS)
    max_stall_seconds: Amount = _flag(
        10, "Time for headers or a pause. After it, a body must average 8 KiB/s.", _LIMITS
    )

    job_folder: _Path | None = _flag(
        None, "For uploads and results; replicas share it. Default: in --state.", _JOBS
    )
    job_roots: _Paths = _flag((), "Folders that jobs may read, between commas.", _JOBS)
    job_lease_seconds: float = _flag(20, "Time until a dead worker's job is taken.", _JOBS, ge=2)
    keep_pixels_hours: Duration = _flag(
        0, "Hours to keep an ended job's uploaded slides, for the console to show.", _JOBS
    )
    keep_reviewed_days: Amount | None = _flag(
        None, "Days to keep a slide in the worklist once it is reviewed. Default: for good.", _JOBS
    )
    max_jobs: Count = _flag(16, "Jobs queued or running.", _JOBS)
    max_ended_jobs: Count = _flag(100, "Ended jobs kept. Slides outlive their jobs.", _JOBS)
    max_job_mib: Amount = _flag(4096, "The size of an archive, packed or unpacked.", _JOBS)
    max_job_files: Count = _flag(100_000, "Files in an archive.", _JOBS)

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Take the options that are not None, then the environment, then the defaults."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            if (name := str(fault["loc"][0])) not in cls.model_fields:
                raise InputError(f"{name} is not a setting. See `pcir serve --help`.") from None
            raise InputError(
                f"{flag(name)} ({variable(name)}) is {fault['input']}. {fault['msg']}."
            ) from None

    @property
    def max_request_bytes(self) -> int:
        """`max_request_mib` in bytes."""
        return int(self.max_request_mib * MIB)

    @property
    def has_keys(self) -> bool:
        """Whether keys are given. A source that holds none stops the start."""
        return self.api_keys is not None or self.api_key_file is not None

    @property
    def worker_count(self) -> int:
        """The workers to start. One's Python fills about two cores, long before it fills a GPU."""
        return self.workers or max(1, min(_MAX_DEFAULT_WORKERS, available_cores() // 2))

    @property
    def thread_count(self) -> int:
        """The CPU threads that score one batch."""
        return self.threads or max(1, available_cores() // self.worker_count // INFERENCE_THREADS)

    @property
    def job_files(self) -> Path | None:
        """The folder for jobs. Replicas need one that they share, which cannot be guessed."""
        return self.job_folder or (None if "://" in self.state else Path(self.state, "jobs"))

    def environment(self) -> dict[str, str]:
        """Give the variables from which a worker process reads these same settings."""
        parts = {name: value if isinstance(value, tuple) else [value] for name, value in self}
        return {variable(n): ",".join(str(p) for p in parts[n] if p is not None) for n in parts}


def flag(name: str) -> str:
    """Spell a setting as an option of `pcir serve`."""
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    """Spell a setting as an environment variable."""
    return f"PCIR_{name.upper()}"
