"""Who may call the API: holders of a key or, where there are no keys, this machine alone."""

import hashlib
import hmac
from ipaddress import ip_address

from pcir.errors import InputError
from pcir_serving.errors import Forbidden, Unauthorized
from pcir_serving.settings import Settings

_CURE = (
    "Set PCIR_API_KEYS or --api-key-file, or let anyone in with --allow-unauthenticated "
    "(PCIR_ALLOW_UNAUTHENTICATED=true)."
)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._digests = [_digest(key) for key in _keys(settings)]
        self._is_local_only = not self._digests and not settings.allow_unauthenticated

    def check_binding(self, address: str) -> None:
        if self._is_local_only and not _is_loopback(address):
            raise InputError(f"--host {address} is open to other machines, with no key. {_CURE}")

    def check_call(self, key: str | None, local_address: str) -> None:
        """The address is checked for each call too, as `bentoml serve --host` asks nobody."""
        if self._is_local_only and not _is_loopback(local_address):
            raise Forbidden(f"This server has no API key, so it answers only on loopback. {_CURE}")
        if not self._digests:
            return
        # Digests are of one length and all are compared, so the time taken tells nothing.
        given = _digest(key or "")
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            fault = "The API key is not known." if key else "This route needs an API key."
            raise Unauthorized(f'{fault} Send the header "Authorization: Bearer KEY".')


def _keys(settings: Settings) -> list[str]:
    keys = []
    if settings.api_keys is not None:
        keys += _checked(settings.api_keys.get_secret_value().split(","), "PCIR_API_KEYS")
    if file := settings.api_key_file:
        try:
            lines = file.read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise InputError(f"--api-key-file {file} cannot be read: {error.strerror}.") from None
        keys += _checked([line for line in lines if not line.lstrip().startswith("#")], str(file))
    return keys


def _checked(entries: list[str], source: str) -> list[str]:
    """A source with no key in it is a mistake, and must not leave the server open."""
    keys = [key for entry in entries if (key := entry.strip())]
    if not keys:
        raise InputError(f"{source} holds no API key. Make one with: openssl rand -hex 32")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise InputError(f"{source} holds a key that no header can carry. Use printable ASCII.")
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
