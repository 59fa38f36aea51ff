"""Who may do what: named keys with roles or, on a keyless server, its own pages and scripts."""

import hashlib
import shlex
from collections.abc import Iterator, Mapping
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from pcir.errors import InputError
from pcir_serving.errors import Forbidden, Unauthorized
from pcir_serving.settings import Settings

Role = Literal["score", "review", "monitor", "admin"]

_HINT = (
    "Set PCIR_API_KEYS or --api-key-file, or let anyone in with --allow-unauthenticated "
    "(PCIR_ALLOW_UNAUTHENTICATED=true)."
)
_PROXY_HINT = "If that is a proxy in front of this server, add it to --allowed-hosts."


class Caller(NamedTuple):
    """The key that a request carried. Keys that share a name are one caller, as in a rotation."""

    name: str
    role: Role

    def may(self, *roles: Role) -> bool:
        """Tell whether the caller has one of these roles. `review` includes `score`."""
        return self.role in (*roles, "admin") or (self.role == "review" and "score" in roles)


ANONYMOUS = Caller("anonymous", "admin")


class Access:
    """The server's API keys, and the rules that stand in for them when it has none."""

    def __init__(self, settings: Settings) -> None:
        self.keys: dict[bytes, Caller] = {}  # By each key's SHA-256.
        for place, line in _key_lines(settings):
            digest, caller = _read_key(place, line)
            if self.keys.setdefault(digest, caller) != caller:
                raise InputError(f"{place} repeats a key, with another role or name. Keep one.")
        self._is_local_only = not self.keys and not settings.allow_unauthenticated
        self._listens_beyond = settings.allow_unauthenticated and not _is_loopback(settings.host)
        self._allowed = set(map(_allowed_host, settings.allowed_hosts))
        self._names = {"0.0.0.0", settings.host.lower(), *(name for name, _ in self._allowed)}

    def check_binding(self, address: str) -> None:
        """Refuse to listen beyond loopback with no key, unless that was asked for."""
        if self._is_local_only and not _is_loopback(address):
            raise InputError(f"--host {address} is open to other machines, with no key. {_HINT}")

    def authorise(self, headers: Mapping[str, str], roles: tuple[Role, ...]) -> Caller:
        """Return the request's caller, unless its key is unknown or has none of `roles`."""
        if not self.keys:
            return ANONYMOUS
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        # Only digests are compared, so the time taken tells nothing about a key.
        if (caller := self.keys.get(_digest(key))) is None:
            fault = "The API key is not known." if key else "This route needs an API key."
            raise Unauthorized(f'{fault} Send the header "Authorization: Bearer KEY".')
        if not caller.may(*roles):
            raise Forbidden(
                f'The key "{caller.name}" has the role {caller.role}, and this needs '
                f"{' or '.join(roles)}."
            )
        return caller

    def check_source(self, headers: Mapping[str, str], local_address: str) -> None:
        """Raise `Forbidden` if a keyless server is called by another machine or another web page.

        The Origin stops cross-site requests, and the Host stops DNS rebinding.
        """
        if self.keys:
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


def _key_lines(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield each line that holds a key, after its place for messages."""
    sources = {}
    if settings.api_keys is not None:
        sources["PCIR_API_KEYS entry"] = settings.api_keys.split(",")
    if file := settings.api_key_file:
        try:
            text = file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(f"--api-key-file {file} cannot be read: {error.strerror}.") from None
        sources[f"{file} line"] = ["" if s.lstrip()[:1] == "#" else s for s in text.splitlines()]
    for source, lines in sources.items():
        if not any(map(str.strip, lines)):  # That is a mistake, and must not leave the server open.
            name = source.rpartition(" ")[0]
            raise InputError(f"{name} holds no API key. Make one with: openssl rand -hex 32")
        yield from ((f"{source} {n}", line) for n, line in enumerate(lines, 1) if line.strip())


def _read_key(place: str, line: str) -> tuple[bytes, Caller]:
    """Read `KEY [role=ROLE] [name=NAME]`. No message quotes the line, which is a secret."""
    key, *rest = line.split(maxsplit=1)
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{place} holds a key that no header can carry. Use printable ASCII.")
    try:
        pairs = [word.split("=", 1) for word in shlex.split("".join(rest), comments=True)]
        given = {field.lower(): value for field, value in pairs}
    except ValueError:
        pairs, given = [[]], {}
    role: Any = given.get("role", "admin").lower()
    # A slow hash, so that whoever reads the state or a log cannot cheaply guess a weak key.
    key_id = hashlib.pbkdf2_hmac("sha256", _digest(key), b"pcir jobs", 20_000, 8).hex()
    name = given.get("name", f"key-{key_id[:8]}")
    has_key = "role=" not in key.lower() and "name=" not in key.lower()
    is_known = len(given.keys() & {"role", "name"}) == len(pairs) and role in get_args(Role)
    if not (has_key and is_known and 0 < len(name) <= 100 and name.isprintable()):
        raise InputError(
            f"{place} is not KEY [role={'|'.join(get_args(Role))}] [name=NAME]. A key has no "
            'spaces, and a name with spaces needs quotes: name="Breast team".'
        )
    return _digest(key), Caller(name, role)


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
