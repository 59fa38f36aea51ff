"""The server's settings. Workers are other processes, so each is also a `PCIR_*` variable."""

from pathlib import Path
from typing import Any, Self

from platformdirs import user_state_dir
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from pcir.errors import InputError
from pcir.images import MAX_SIDE

MIB = 2**20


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
    workers: PositiveInt = 1
    threads: PositiveInt | None = None
    runtime: str = "auto"
    state: str = Field(default_factory=lambda: user_state_dir("pcir"), min_length=1, repr=False)
    false_alarm_rate: float | None = Field(default=None, gt=0, lt=1)

    max_request_mib: PositiveFloat = 64
    max_request_patches: PositiveInt = 1024
    max_request_megapixels: PositiveFloat = 128
    max_side: PositiveInt = MAX_SIDE
    max_sites: PositiveInt = 256
    max_queue_mib: PositiveFloat = 128
    max_queue_patches: PositiveInt = 2048
    max_upload_seconds: PositiveFloat = 60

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

    def environment(self) -> dict[str, str]:
        """The variables from which a worker gets these same settings."""
        values = self.model_dump(exclude_none=True)
        return {_variable(name): str(value) for name, value in values.items()}

    @field_validator("bundle")
    @classmethod
    def _absolute_bundle(cls, path: Path) -> Path:
        # Workers run in another folder. Links stay unresolved, as they may be pointed elsewhere.
        return path.expanduser().absolute()

    @field_validator("state")
    @classmethod
    def _absolute_state(cls, state: str) -> str:
        return state if "://" in state else str(Path(state).expanduser().absolute())


def _variable(name: str) -> str:
    return f"PCIR_{name.upper()}"
