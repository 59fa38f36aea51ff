"""The server's settings. Workers are other processes, so each is also a `PCIR_*` variable."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_state_dir
from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.parallel import INFERENCE_THREADS, available_cores

MIB = 2**20
_MAX_DEFAULT_WORKERS = 4

LogFormat = Literal["auto", "json", "text"]


class Settings(BaseSettings):
    """`pcir serve --help` says what each one means."""

    model_config = SettingsConfigDict(
        env_prefix="PCIR_",
        env_ignore_empty=True,
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
    )

    bundle: Path = Path("bundle")  # Where a Bento carries it.
    host: str = "127.0.0.1"
    port: int = Field(default=3000, ge=1, le=65535)
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    runtime: str = "auto"
    state: str = Field(default_factory=lambda: user_state_dir("pcir"), min_length=1, repr=False)
    false_alarm_rate: float | None = Field(default=None, gt=0, lt=1)

    api_keys: SecretStr | None = None  # Never an option, which any user of the machine could read.
    api_key_file: Path | None = None
    allow_unauthenticated: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    log_format: LogFormat = "auto"
    audit_log: Path | None = None

    max_request_mib: PositiveFloat = 64
    max_request_patches: PositiveInt = 1024
    max_request_megapixels: PositiveFloat = 128
    max_side: PositiveInt = MAX_SIDE
    max_sites: PositiveInt = 256
    max_queue_mib: PositiveFloat = 80
    max_queue_patches: PositiveInt = 1280  # The largest request, and room beside it.
    max_queue_requests: PositiveInt = 128
    max_upload_seconds: PositiveFloat = 60
    max_stall_seconds: PositiveFloat = 10

    job_folder: Path | None = None
    job_roots: Annotated[tuple[Path, ...], NoDecode] = ()
    job_lease_seconds: float = Field(default=20, ge=2)
    max_jobs: PositiveInt = 16
    max_ended_jobs: PositiveInt = 100
    max_job_mib: PositiveFloat = 4096
    max_job_files: PositiveInt = 100_000

    @classmethod
    def of(cls, **options: Any) -> Self:
        """From the options that are not None, then the environment, then the defaults."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            raise InputError(
                f"--{name.replace('_', '-')} ({_variable(name)}) is {fault['input']}. "
                f"{fault['msg']}."
            ) from None

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request_mib * MIB)

    @property
    def max_job_bytes(self) -> int:
        return int(self.max_job_mib * MIB)

    @property
    def worker_count(self) -> int:
        """A worker keeps two cores busy, one with each lane."""
        if self.workers or self.runtime in ("cuda", "tensorrt"):
            return self.workers or 1
        return max(1, min(_MAX_DEFAULT_WORKERS, available_cores() // 2))

    @property
    def thread_count(self) -> int:
        return self.threads or max(1, available_cores() // self.worker_count // INFERENCE_THREADS)

    @property
    def job_files(self) -> Path | None:
        """Replicas need a folder that they share, and that cannot be guessed."""
        return self.job_folder or (None if "://" in self.state else Path(self.state, "jobs"))

    def environment(self) -> dict[str, str]:
        """The variables from which a worker gets these same settings."""
        values = self.model_dump(exclude_none=True)
        values["job_roots"] = ",".join(map(str, self.job_roots))
        values["api_keys"] = self.api_keys.get_secret_value() if self.api_keys else ""
        return {_variable(name): str(value) for name, value in values.items()}

    @field_validator("bundle", "api_key_file", "tls_cert", "tls_key", "audit_log", "job_folder")
    @classmethod
    def _absolute_path(cls, path: Path | None) -> Path | None:
        # Workers run in another folder. Links stay unresolved, as they may be pointed elsewhere.
        return path and path.expanduser().absolute()

    @field_validator("job_roots", mode="before")
    @classmethod
    def _absolute_roots(cls, roots: Any) -> list[Path]:
        if isinstance(roots, str):
            roots = filter(None, map(str.strip, roots.split(",")))
        return [Path(root).expanduser().absolute() for root in roots]

    @field_validator("state")
    @classmethod
    def _absolute_state(cls, state: str) -> str:
        return state if "://" in state else str(Path(state).expanduser().absolute())


def _variable(name: str) -> str:
    return f"PCIR_{name.upper()}"
