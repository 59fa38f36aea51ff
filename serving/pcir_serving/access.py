"""Who may call the API: holders of a key or, on a keyless server, its own pages and scripts."""

import hashlib
import hmac
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from pcir.errors import InputError
from pcir_serving.errors import Forbidden, Unauthorized
from pcir_serving.settings import Settings

_HINT = (
    "Set PCIR_API_KEYS or --api-key-file, or let anyone in with --allow-unauthenticated "
    "(PCIR_ALLOW_UNAUTHENTICATED=true)."
)
_PROXY_HINT = "If that is a proxy in front of this server, add it to --allowed-hosts."


class Access:
    """The server's API keys, and the rules that stand in for them when it has none."""

    def __init__(self, settings: Settings) -> None:
        self.key_digests = [_digest(key) for key in _keys(settings)]
        self._is_local_only = not self.key_digests and not settings.allow_unauthenticated
        self._listens_beyond = settings.allow_unauthenticated and not _is_loopback(settings.host)
        self._allowed = set(map(_allowed_host, settings.allowed_hosts))
        self._names = {"0.0.0.0", *(name for name, _ in self._allowed)}

    def check_binding(self, address: str) -> None:
        """Refuse to listen beyond loopback with no key, unless that was asked for."""
        if self._is_local_only and not _is_loopback(address):
            raise InputError(f"--host {address} is open to other machines, with no key. {_HINT}")

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Raise `Unauthorized` if the server has keys and the request carries none of them."""
        if not self.key_digests:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        # Digests are of one length and all are compared, so the time taken tells nothing.
        given = _digest(key)
        if not sum(hmac.compare_digest(given, digest) for digest in self.key_digests):
            fault = "The API key is not known." if key else "This route needs an API key."
            raise Unauthorized(f'{fault} Send the header "Authorization: Bearer KEY".')

    def check_source(self, headers: Mapping[str, str], local_address: str) -> None:
        """Raise `Forbidden` if a keyless server is called by another machine or another web page.

        The Origin stops cross-site requests, and the Host stops DNS rebinding.
        """
        if self.key_digests:
            return
        on_loopback = _is_loopback(local_address)
        if self._is_local_only and not on_loopback:  # `bentoml serve --host` asks nobody.
            raise Forbidden(f"This server has no API key, so it answers only on loopback. {_HINT}")
        host = headers.get("host", "localhost")
        name, _ = own = _name_and_port(host)
        if on_loopback and not (self._listens_beyond or _is_loopback(name) or name in self._names):
            raise Forbidden(
                f"This server has no API key, and {host[:100]!r} is not its name. {_PROXY_HINT}"
            )
        if (origin := headers.get("origin")) is not None:
            page = _name_and_port(origin.partition("://")[2])
            if not page[0] or (page != own and page not in self._allowed):
                raise Forbidden(
                    f"This server has no API key, so it answers no page from {origin[:100]!r}. "
                    f"{_PROXY_HINT}"
                )
        # A page's images, scripts and frames carry no Origin. A link may still be followed.
        elif headers.get("sec-fetch-site") in ("cross-site", "same-site") and (
            headers.get("sec-fetch-dest") != "document"
        ):
            raise Forbidden("This server has no API key, so it answers only its own pages.")


def _keys(settings: Settings) -> list[str]:
    keys = []
    if settings.api_keys is not None:
        keys += _checked(settings.api_keys.split(","), "PCIR_API_KEYS")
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


def _allowed_host(entry: str) -> tuple[str, int | None]:
    name, port = _name_and_port(entry.rpartition("://")[2].removesuffix("/"))
    if not name or "*" in name:
        raise InputError(
            f"--allowed-hosts has {entry!r}, which is not a host. Write pcir.example or "
            "pcir.example:8443, with no wildcard."
        )
    return name, port


@lru_cache(maxsize=64)
def _name_and_port(host: str) -> tuple[str, int | None]:
    """Split a host as a URL writes it. The name is empty if it is no host at all."""
    try:
        url = urlsplit(f"//{host}")
        port = None if url.port in (80, 443) else url.port  # Browsers leave these out.
    except ValueError:
        return "", None
    is_bare = url.netloc == host and "@" not in host
    return (url.hostname or "").removesuffix(".") if is_bare else "", port


@lru_cache(maxsize=64)
def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
