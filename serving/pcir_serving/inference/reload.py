"""Changes the model in service, without a pause in scoring.

The worker that is asked loads the new bundle first. If that works it publishes the change, and the
others follow. The state's database has no part in this, so a reload works while that is down.
"""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

import pcir
from pcir.bundle import Bundle, lost_sites, open_bundle
from pcir.storage import Busy, write_file, writer_lock
from pcir_serving import errors
from pcir_serving.inference.models import Deployments, load_scorer
from pcir_serving.inference.revisions import Copy, InService, Revisions
from pcir_serving.scratch import is_running
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store

logger = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS, _PATIENCE_SECONDS = 0.2, 5, 600


def loss_of(sites: list[str]) -> str:
    """Say what follows for the sites whose calibration a bundle lacks."""
    return (
        f"It lacks the calibration of {', '.join(map(repr, sites))}, so the false-positive rate is "
        "not assured there. `pcir calibrate` adds a site."
    )


class Reloader:
    """One worker's model in service, and its part in changing that. For the event loop only."""

    def __init__(self, settings: Settings, scratch: Path, store: Store) -> None:
        self._settings, self._scratch = settings, scratch
        self._revisions = Revisions(settings, scratch)
        self._changing = asyncio.Lock()
        self._report("")  # From here on, a change waits for this worker.
        self.in_service = self._revisions.start()
        scorer = load_scorer(settings, self.in_service.live.folder)
        self.deployments = Deployments(scorer, store, settings)
        self._report(self.in_service.live.folder.name)

    async def follow(self) -> None:
        """Take each model that another worker puts in service, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            wanted = None if self._changing.locked() else self._revisions.read()
            if wanted and wanted != self.in_service:
                try:
                    async with self._changing:
                        self._take(wanted, await self._load(wanted.live))
                except Exception:
                    logger.exception("Revision %s failed to load here.", wanted.live.revision)
                    await asyncio.sleep(_RETRY_SECONDS)

    async def change(self, name: str, *, force: bool, keep_sites: bool = False) -> None:
        """Have every worker serve the bundle that a path or tag names."""
        try:
            if self._changing.locked():
                raise Busy
            async with self._changing:
                with writer_lock(self._scratch / "reload", wait=False):
                    bundle = await asyncio.to_thread(open_bundle, name)
                    if refusal := self.refusal(bundle, force=force, keep_sites=keep_sites):
                        raise refusal
                    await self._change_to(bundle, is_source=name == self._settings.bundle)
        except pcir.BundleError as error:
            raise errors.BadBundle(f"{error} The old model goes on serving.") from None
        except Busy:
            raise errors.Conflict("Another change of model is under way. Wait for it.") from None
        except TimeoutError:
            raise errors.Conflict("A worker still has the old model. See the log.") from None
        except OSError as error:
            raise errors.NoRoom(f"No copy of the bundle can be kept: {error.strerror}.") from None

    def refusal(
        self, bundle: Bundle, *, force: bool = False, keep_sites: bool = False
    ) -> errors.Problem | None:
        """Say all that speaks against putting a bundle in service, if anything does."""
        live = self.deployments.current.scorer.bundle
        lost = lost_sites(live, bundle.calibration.sites) if keep_sites or not force else []
        reasons = [loss_of(lost)] if lost else []
        if (check := bundle.metadata.check).at_chance and not force:
            reasons.append(f"It is no better than chance, with an AUROC of {check.auroc:.2f}.")
        text = " ".join([f"Revision {bundle.revision} is refused unless forced.", *reasons])
        kind = errors.CalibrationLost if lost else errors.NoBetterThanChance
        return kind(text) if reasons else None

    async def _change_to(self, bundle: Bundle, *, is_source: bool) -> None:
        old = self._revisions.read() or self.in_service
        copy = await asyncio.to_thread(self._revisions.copy, bundle)
        try:
            scorer = await self._load(copy)
            source = bundle.revision if is_source else old.source
            new = await asyncio.to_thread(self._revisions.publish, old, copy, source, old.shadow)
        except pcir.PcirError as error:
            raise pcir.BundleError(str(error).replace(str(copy.folder), str(bundle.path))) from None
        finally:
            self._revisions.discard({copy.folder})
        self._take(new, scorer)
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while any(
                is_running(int(file.stem)) and file.read_text() != copy.folder.name
                for file in self._scratch.glob("*.serving")
            ):
                await asyncio.sleep(_POLL_SECONDS / 4)

    async def _load(self, copy: Copy) -> pcir.Scorer:
        return await asyncio.to_thread(load_scorer, self._settings, copy.folder)

    def _take(self, in_service: InService, scorer: pcir.Scorer) -> None:
        self.in_service = in_service
        self.deployments.switch(scorer)
        self._report(in_service.live.folder.name)

    def _report(self, copy: str) -> None:
        with suppress(OSError):  # A full disk must not stop a worker.
            write_file(self._scratch / f"{os.getpid()}.serving", copy.encode(), durable=False)
