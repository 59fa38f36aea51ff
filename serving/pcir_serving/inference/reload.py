"""Keeps all of one server's workers on one bundle, and has all of them change it or none.

One file holds the standing order: the copy to serve and, during a reload, another to try. Each
worker writes its reply to a file of its own. Only if all could load the new copy are they told to
serve it. The state store has no part in this, so a reload works while that is down.
"""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

import pcir
from pcir.storage import write_file
from pcir_serving.errors import BadBundle, Conflict, NoRoom
from pcir_serving.inference import copies
from pcir_serving.inference.models import load_scorer
from pcir_serving.monitoring.metric_files import is_running, server_folder
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 600
_INTERRUPTED = "A worker was started during the reload. If one died of it, is memory short?"


class ReloadCommand(NamedTuple):
    id: str
    serve: str
    trial: str | None = None


def register(settings: Settings) -> tuple[ReloadCommand, pcir.Scorer]:
    """The standing order, and the scorer with which a new worker starts."""
    with suppress(OSError):  # First, so that a reload meanwhile waits for this worker.
        _write(_reply_file(), {})
    order = _standing_order() or _first_order(settings.bundle)
    try:
        return order, load_scorer(settings, Path(order.serve))
    except pcir.BundleError as error:  # Some systems clear old temporary files.
        logger.warning("The server's copy failed, so %s is read: %s", settings.bundle, error)
        return order, load_scorer(settings, settings.bundle)


async def follow_orders(
    order: ReloadCommand, settings: Settings, switch: Callable[[pcir.Scorer], Awaitable[None]]
) -> None:
    """Runs in each worker, from the order under which it enrolled, until it is cancelled."""
    # A trial may be what killed the worker before this one, so it is not made again.
    error = _INTERRUPTED if order.trial else None
    serving, written = order.serve, None
    tried: dict[str, pcir.Scorer] = {}

    async def load(copy: str) -> pcir.Scorer:
        return await asyncio.to_thread(load_scorer, settings, Path(copy))

    while True:
        if (newer := _standing_order()) and newer != order:
            order, error = newer, None
            try:
                if order.serve != serving:
                    await switch(tried.get(order.serve) or await load(order.serve))
                    serving = order.serve
                tried.clear()
                if order.trial:
                    tried[order.trial] = await load(order.trial)
            except Exception as fault:  # noqa: BLE001 - Runtimes have errors of their own.
                error = str(fault) or type(fault).__name__
        if order != written:
            with suppress(OSError):
                _write(_reply_file(), {"id": order.id, "error": error})
                written = order
        await asyncio.sleep(_POLL_SECONDS)


async def reload_all(bundle: Path) -> None:
    """Returns once every worker is serving what is now at `bundle`."""
    try:
        with FileLock(server_folder() / "reload.lock", blocking=False):
            await _change_to(bundle)
    except pcir.BundleError as error:
        logger.warning("A reload was refused: %s", error)
        raise BadBundle(f"{error} The old model goes on serving.") from None
    except Timeout:
        raise Conflict("A reload is under way. Wait for it.") from None
    except TimeoutError:
        raise Conflict("A worker did not answer. See the log, and try again.") from None
    except OSError as error:
        raise NoRoom(f"The bundle cannot be passed to the workers: {error.strerror}.") from None


async def _change_to(bundle: Path) -> None:
    old = standing.serve if (standing := _standing_order()) else str(bundle)
    new = str(await asyncio.to_thread(copies.make, bundle))
    refusal = await _give_order(old, trial=new)
    chosen = old if refusal else new
    straggler = await _give_order(chosen)
    await asyncio.to_thread(copies.keep_only, Path(chosen))
    if refusal:
        raise pcir.BundleError(refusal.replace(new, str(bundle)))
    if straggler:
        raise Conflict(f"A worker is still on the old model. Try again. {straggler}")


async def _give_order(serve: str, trial: str | None = None) -> str | None:
    """Waits for every worker's reply, and gives the first error in them."""
    order = ReloadCommand(uuid.uuid4().hex, serve, trial)
    _write(_order_file(), order._asdict())
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            await asyncio.sleep(_POLL_SECONDS / 4)
            files = server_folder().glob("*.reply")
            replies = [_read(file) for file in files if is_running(int(file.stem))]
            if replies and all(reply.get("id") == order.id for reply in replies):
                return next((reply["error"] for reply in replies if reply["error"]), None)


def _first_order(bundle: Path) -> ReloadCommand:
    try:
        with FileLock(server_folder() / "start.lock"):
            if not (order := _standing_order()):
                order = ReloadCommand("first", str(copies.make(bundle)))
                _write(_order_file(), order._asdict())
            return order
    except OSError as error:
        logger.warning("No copy of the bundle can be kept: %s.", error.strerror)
        return ReloadCommand("first", str(bundle))


def _standing_order() -> ReloadCommand | None:
    stored = _read(_order_file())
    return ReloadCommand(**stored) if stored else None


def _order_file() -> Path:
    return server_folder() / "reload.order"


def _reply_file() -> Path:
    return server_folder() / f"{os.getpid()}.reply"


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except OSError:
        return {}


def _write(file: Path, message: dict[str, Any]) -> None:
    write_file(file, json.dumps(message).encode(), durable=False)
