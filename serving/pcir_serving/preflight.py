"""Mistakes in the settings, found before any worker starts."""

import errno
import logging
import os
import signal
import socket
import ssl
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing

from pcir.errors import InputError, PcirError
from pcir_serving.access import Access
from pcir_serving.inference.deployments import load_scorer
from pcir_serving.inference.revisions import first_bundle
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.settings import Settings
from pcir_serving.state.store import StateStoreError, Store, with_own_state

logger = logging.getLogger(__name__)


def check(settings: Settings) -> Settings:
    """Try the keys, files, models and state, and return the settings that workers are to have."""
    Access(settings)
    AuditLog(settings.audit_log)
    _check_tls(settings)
    settings = with_own_state(settings)
    _check_jobs(settings)
    # In another process, so that the supervisor never holds a model or a GPU's memory.
    ignore_ctrl_c = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(1, initializer=signal.signal, initargs=ignore_ctrl_c) as pool:
        try:
            pool.submit(_try_models, settings).result()
        except BrokenExecutor:
            raise PcirError("Loading the model ran out of memory, or crashed.") from None
    store = Store(settings.state, has_keys=settings.has_keys)
    try:
        with closing(store), store.transaction():
            logger.info("The state is in %s.", store)
    except StateStoreError as error:
        if store.is_local:  # A remote database may be down, now as at any time.
            raise InputError(f"{store} cannot be used: {error}. Choose another --state.") from None
        logger.warning("Drift and jobs are unavailable until %s answers: %s", store, error)
    return settings


def free_address(settings: Settings) -> str:
    """Give the host as an IP address, once it is seen that the port can be had."""
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        Access(settings).check_binding(str(address[0]))
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError):
        raise InputError(f'--host "{host}" is not an address. Try 127.0.0.1.') from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PcirError(f"Port {port} is in use on {host}. Choose another --port.") from None
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(f"Cannot listen on --host {host}, --port {port}: {cause}.") from None
    return str(address[0])


def _try_models(settings: Settings) -> None:
    for bundle in filter(None, [first_bundle(settings)[0].path, settings.shadow]):
        load_scorer(settings, bundle)


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key:
            raise InputError("--tls-key needs --tls-cert.")
        return
    try:
        # With no password given, OpenSSL would ask for one on the terminal.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise InputError(
            f"--tls-cert {settings.tls_cert} and its key cannot be used: {error.strerror}. "
            "Give a PEM certificate, and its unencrypted key in that file or in --tls-key."
        ) from None


def _check_jobs(settings: Settings) -> None:
    for root in settings.job_roots:
        if not root.is_dir():
            raise InputError(f"--job-roots names {root}, which is not a folder.")
    if folder := settings.job_folder:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"--job-folder {folder} cannot be used: {error.strerror}.") from None
