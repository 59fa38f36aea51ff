"""Has all of one server's workers change to the bundle at the served path, or none of them.

The worker that is asked writes an order to a file, and each worker, itself too, writes a reply.
First all load the bundle beside the old one. Only if all got the same one do they switch.
The state store has no part in it, so a reload works while that is down.
"""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

import pcir
from pcir_serving.metric_files import is_running, server_folder
from pcir_serving.problems import BadBundle, Conflict, NoRoom

logger = logging.getLogger(__name__)

Step = Literal["load", "switch", "drop"]

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 600  # A TensorRT engine may have to be built.


def enrol() -> None:
    """Before a worker first reads the bundle, so that a reload meanwhile waits for it."""
    with suppress(OSError):
        _write(_reply_file(), {})


async def reload_all() -> None:
    """Returns once every worker is serving the new bundle."""
    try:
        with FileLock(server_folder() / "reload.lock", blocking=False):
            replies = await _order("load")
            errors = [reply["error"] for reply in replies if "error" in reply]
            if not errors and any(reply != replies[0] for reply in replies):
                errors = ["The bundle changed while it was being loaded. Try again."]
            await _order("drop" if errors else "switch")
    except Timeout:
        raise Conflict("A reload is under way. Wait for it.") from None
    except TimeoutError:
        raise Conflict("A worker did not answer. See the log, and try again.") from None
    except OSError as error:
        raise NoRoom(f"The workers cannot be told: {error.strerror}.") from None
    if errors:
        logger.warning("A reload was refused: %s", errors[0])
        raise BadBundle(f"{errors[0]} The old model goes on serving.")


async def follow_orders(
    load: Callable[[], pcir.Scorer], switch: Callable[[pcir.Scorer], Awaitable[None]]
) -> None:
    """Runs in each worker until it is cancelled."""
    loaded: pcir.Scorer | None = None
    reply: dict[str, Any] = {}
    written = None
    while True:
        order = _read(_order_file())
        if order and order["id"] != reply.get("id"):
            reply = {"id": order["id"]}
            if order["step"] == "switch" and loaded:
                await switch(loaded)
            loaded = None
            if order["step"] == "load":
                try:
                    loaded = await asyncio.to_thread(load)
                    reply["files"] = loaded.bundle.metadata.files
                except Exception as error:  # noqa: BLE001 - Runtimes have errors of their own.
                    reply["error"] = str(error) or type(error).__name__
        if reply != written:
            with suppress(OSError):
                _write(_reply_file(), reply)
                written = reply
        await asyncio.sleep(_POLL_SECONDS)


async def _order(step: Step) -> list[dict[str, Any]]:
    order = {"id": uuid.uuid4().hex, "step": step}
    _write(_order_file(), order)
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            await asyncio.sleep(_POLL_SECONDS / 4)
            files = server_folder().glob("*.reply")
            replies = [_read(file) for file in files if is_running(int(file.stem))]
            if replies and all(reply.get("id") == order["id"] for reply in replies):
                return replies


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
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(message))
    draft.replace(file)
