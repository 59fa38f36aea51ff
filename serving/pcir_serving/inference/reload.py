"""Keeps all of a server's workers on one bundle, and has all of them change it or none.

A reload is a two-phase commit through files. The command names the bundle to serve and, in the
first phase, a candidate to load. Each worker replies in a file of its own, and only if all could
load the candidate are they told to serve it. The state store has no part in this, so a reload
works while that is down.

Workers load from the server's own copies, so one that is restarted gets the model in service,
whatever has been put at the served path since.
"""

import asyncio
import json
import logging
import os
import shutil
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

import pcir
from pcir.bundle import Bundle, open_bundle
from pcir.storage import write_file
from pcir_serving.errors import BadBundle, Conflict, NoRoom
from pcir_serving.folders import Folders
from pcir_serving.inference.model_store import copy_bundle, find_bundle
from pcir_serving.inference.models import load_scorer
from pcir_serving.monitoring.metric_files import is_running
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_TIMEOUT_SECONDS = 600
_INTERRUPTED = "A worker was started during the reload. If one died of it, is memory short?"


class ReloadCommand(NamedTuple):
    """What every worker is to serve, to load as a candidate, and to run as the shadow."""

    id: str
    serve: str
    candidate: str | None = None
    shadow: str | None = None


class Reloader:
    """One worker's part in reloads. Making it registers the worker, so that reloads wait for it."""

    def __init__(self, settings: Settings, folders: Folders) -> None:
        self._settings = settings
        self._folders = folders
        self._command_file = folders.control / "reload.command"
        self._reply_file = folders.control / f"{os.getpid()}.reply"
        with suppress(OSError):
            _write(self._reply_file, {})
        self._command = self._latest_command() or self._first_command()

    def load_live(self) -> pcir.Scorer:
        """Load the model that is in service."""
        return self._load_copy(self._command.serve, self._settings.bundle)

    def load_shadow(self) -> pcir.Scorer | None:
        """Load the shadow, if there is one, for a single thread."""
        copy, original = self._command.shadow, self._settings.shadow
        return self._load_copy(copy, original, threads=1) if copy and original else None

    async def follow(self, switch: Callable[[pcir.Scorer], Awaitable[None]]) -> None:
        """Carry out each new command, and reply to it, until cancelled."""
        # A candidate may be what killed the worker before this one, so it is not loaded again.
        error = _INTERRUPTED if self._command.candidate else None
        serving, answered = self._command.serve, None
        loaded: dict[str, pcir.Scorer] = {}

        async def load(copy: str) -> pcir.Scorer:
            return await asyncio.to_thread(load_scorer, self._settings, Path(copy))

        while True:
            if (command := self._latest_command()) and command != self._command:
                self._command, error = command, None
                try:
                    if command.serve != serving:
                        await switch(loaded.get(command.serve) or await load(command.serve))
                        serving = command.serve
                    loaded.clear()
                    if command.candidate:
                        loaded[command.candidate] = await load(command.candidate)
                except Exception as fault:  # noqa: BLE001 - Runtimes have errors of their own.
                    error = str(fault) or type(fault).__name__
            if self._command != answered:
                with suppress(OSError):
                    _write(self._reply_file, {"id": self._command.id, "error": error})
                    answered = self._command
            await asyncio.sleep(_POLL_SECONDS)

    async def reload(self, approve: Callable[[Bundle], None]) -> None:
        """Have every worker serve what the served path or tag now holds, and wait until they do.

        Args:
            approve: Sees the new bundle before any worker does, and may raise to refuse it.
        """
        try:
            with FileLock(self._folders.control / "reload.lock", blocking=False):
                bundle = await asyncio.to_thread(_open, self._settings.bundle)
                approve(bundle)
                await self._change_to(bundle)
        except pcir.BundleError as error:
            logger.warning("A reload was refused: %s", error)
            raise BadBundle(f"{error} The old model goes on serving.") from None
        except Timeout:
            raise Conflict("A reload is under way. Wait for it.") from None
        except TimeoutError:
            raise Conflict("A worker did not answer. See the log, and try again.") from None
        except OSError as error:
            raise NoRoom(f"The bundle cannot be passed to the workers: {error.strerror}.") from None

    async def _change_to(self, bundle: Bundle) -> None:
        old = (self._latest_command() or self._command).serve
        new = await asyncio.to_thread(self._copy, bundle, "live")
        refusal = await self._broadcast(old, candidate=new)
        chosen = old if refusal else new
        straggler = await self._broadcast(chosen)
        for copy in self._folders.copies.glob("live-*"):
            if str(copy) != chosen:
                await asyncio.to_thread(shutil.rmtree, copy, ignore_errors=True)
        if refusal:
            raise pcir.BundleError(refusal.replace(new, self._settings.bundle))
        if straggler:
            raise Conflict(f"A worker is still on the old model. Try again. {straggler}")

    async def _broadcast(self, serve: str, candidate: str | None = None) -> str | None:
        """Give a command, wait for every worker's reply, and return the first error in them."""
        command = ReloadCommand(uuid.uuid4().hex, serve, candidate, self._command.shadow)
        _write(self._command_file, command._asdict())
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while True:
                await asyncio.sleep(_POLL_SECONDS / 4)
                files = self._folders.control.glob("*.reply")
                replies = [_read(file) for file in files if is_running(int(file.stem))]
                if replies and all(reply.get("id") == command.id for reply in replies):
                    return next((reply["error"] for reply in replies if reply["error"]), None)

    def _first_command(self) -> ReloadCommand:
        live, shadow = self._settings.bundle, self._settings.shadow
        try:
            with FileLock(self._folders.control / "start.lock"):
                if not (command := self._latest_command()):
                    command = ReloadCommand(
                        "first",
                        self._copy(_open(live), "live"),
                        shadow=shadow and self._copy(_open(shadow), "shadow"),
                    )
                    _write(self._command_file, command._asdict())
                return command
        except OSError as error:
            logger.warning("No copy of the bundle can be kept: %s.", error.strerror)
            return ReloadCommand(
                "first", str(find_bundle(live)), shadow=shadow and str(find_bundle(shadow))
            )

    def _latest_command(self) -> ReloadCommand | None:
        stored = _read(self._command_file)
        return ReloadCommand(**stored) if stored else None

    def _copy(self, bundle: Bundle, role: str) -> str:
        copy = self._folders.copies / f"{role}-{uuid.uuid4().hex}"
        copy.mkdir(mode=0o700, parents=True)
        try:
            copy_bundle(bundle, copy)
        except BaseException:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        return str(copy)

    def _load_copy(self, copy: str, original: str, threads: int | None = None) -> pcir.Scorer:
        try:
            return load_scorer(self._settings, Path(copy), threads)
        except pcir.BundleError as error:  # Some systems clear old temporary files.
            logger.warning("The server's copy failed, so %s is read: %s", original, error)
            return load_scorer(self._settings, find_bundle(original), threads)


def _open(bundle: str) -> Bundle:
    return open_bundle(find_bundle(bundle))


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except OSError:
        return {}


def _write(file: Path, message: dict[str, Any]) -> None:
    write_file(file, json.dumps(message).encode(), durable=False)
