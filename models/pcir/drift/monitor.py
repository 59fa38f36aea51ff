"""Judges slides and windows against a bundle's references."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import compress
from operator import itemgetter
from typing import TypeVar

import numpy as np

from pcir.calibration.conformal import Calibration
from pcir.drift import messages
from pcir.drift.changes import OTHER_TISSUE
from pcir.drift.report import CAUSES, Change, DriftReport, Signal, SlideCheck, SlideReport, State
from pcir.drift.signals import WindowTest
from pcir.drift.slide_check import MIN_PATCHES, SlideTest
from pcir.drift.window import ANONYMOUS, RUN_PATCHES, WINDOW_SLIDES, RunningSum, Window, WindowSlide

T = TypeVar("T")

_SHIFTED_SHARE = 0.6  # A slide carries a window's shift if it has moved by this much of it.


class Monitor:
    """Runs the immediate check of each slide and the slow check of a window. It keeps no traffic.

    `model` is the graph's hash. A site that is not calibrated is judged by the reference that it is
    most like, of each training site and of them all pooled.
    """

    def __init__(self, calibration: Calibration, model: str, false_alarm_rate: float) -> None:
        self._calibration, self._model, self._rate = calibration, model, false_alarm_rate
        self._known = [calibration.pooled.reference, *calibration.training.values()]
        self.sites, test = calibration.sites, partial(SlideTest, anomalies=calibration.anomalies)
        self._tests = {name: [test(own.reference)] for name, own in self.sites.items()}
        self._others = [test(known, other_site=True) for known in self._known]
        # A live window is judged at every flush, and most of its slides are as they were.
        self.check_slide, self._nearest = _remembered(self._check), _remembered(self._measure)

    def key(self, site: str) -> str:
        """Name all that a site's window depends on, so that adding a hospital resets no other."""
        parts = f"{self._model} {self._calibration.of(site).digest} {self._rate}"
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def report_slide(self, site: str, slide: WindowSlide) -> SlideReport:
        """Check one of a window's slides, and say which it is."""
        check = self.check_slide(site, slide.sums)
        if slide.site_in_drift and check.quality == "ok":
            check = replace(check, quality="warning", message=messages.BEHIND_ALARM)
        return SlideReport(
            **vars(check),
            slide=slide.id.slide,
            patient=slide.id.patient,
            hash=slide.id.hash or slide.id.patient_hash or None,
            first_patch=slide.first_patch,
            first_seen=_iso_time(slide.first_seen),
            last_seen=_iso_time(slide.last_seen),
            patches=slide.sums.count,
            background=slide.sums.background,
            site_in_drift=slide.site_in_drift,
        )

    def is_unusable(self, site: str, slide: RunningSum) -> bool:
        """Say whether a slide is grossly wrong, without working out why."""
        return self._nearest(site, slide)[1] > 1

    def is_rescan(self, site: str, earlier: RunningSum, latest: RunningSum) -> bool:
        """Say whether patches under one id are a sound scan and a broken one, in either order."""
        if not self._tests.get(site, self._others)[0].differ(earlier, latest):
            return False
        was_unusable = self.is_unusable(site, earlier)
        is_judged = was_unusable or earlier.count >= MIN_PATCHES
        return is_judged and was_unusable != self.is_unusable(site, latest)

    def report(self, site: str, window: Window, *, finished: bool = False) -> DriftReport:
        """Judge a site by both checks, and mark the slides that carry a shift of its window.

        `finished` says that no more patches will come.
        """
        distances = self._without_rescanned(site, window)
        patches = sum(slide.sums.count for slide in window.slides)
        is_warm = (finished or len(window.slides) >= WINDOW_SLIDES) and patches >= RUN_PATCHES
        # A few broken scans are named on their own, and must cast no doubt on the sound ones.
        tissue = [slide for slide in distances if slide.sums.count]
        usable = [slide for slide in tissue if distances[slide] <= 1]
        averaged = usable if 2 * len(usable) > len(tissue) else tissue
        slow, carriers = self._slow_check(site, averaged, is_warm=is_warm)
        for slide in carriers:
            slide.site_in_drift = True
        if together := _small_slides_together(list(distances)):
            distances[together] = self._nearest(site, together.sums)[1]

        broken = [slide for slide in distances if distances[slide] > 1]
        shifted = [slide for slide in carriers if distances[slide] <= 1]
        unusable = [self.report_slide(site, slide) for slide in broken]
        bad_slides = unusable + [self.report_slide(site, slide) for slide in shifted]
        # The window's mean measures a shift best, unless the unusable slides are more.
        changes = slow.changes if len(shifted) > len(broken) else _commonest_changes(unusable)
        found = {*slow.causes, *(cause for slide in unusable for cause in slide.causes)}
        worst = max(distances.values(), default=0)
        signals = slow.signals | ({"slide": Signal(worst, 1.0)} if worst else {})
        is_clear = finished and worst > 0 and not any(s.is_over for s in signals.values())
        quiet: State = "elevated" if found else "stable" if is_warm or is_clear else "warming_up"
        first_seen = min((slide.first_seen or "" for slide in bad_slides), default=None)
        report = replace(
            slow,
            state="drift" if found - {"anomaly_rate"} else quiet,
            causes=[cause for cause in CAUSES if cause in found],
            slides=len(window.slides),
            patches=patches,
            signals=signals,
            calibrated=site in self.sites,
            since=(_iso_time(window.drift_since) or first_seen or None) if bad_slides else None,
            changes=changes or slow.changes,
            bad_slides=bad_slides,
            resembles=self._resembled(site, [slide.sums for slide in broken + shifted]),
        )
        return replace(report, message=messages.explain(report, finished=finished))

    def follow(self, site: str, window: Window, now: float) -> DriftReport:
        """Judge a live window, and note in it when the alarm began."""
        report = self.report(site, window)
        began = datetime.fromisoformat(report.since).timestamp() if report.since else now
        window.drift_since = began if report.state == "drift" else None
        return report

    def _resembled(self, site: str, slides: Sequence[RunningSum]) -> str | None:
        """Name another site that these slides fit well, and twice as well as their own."""
        together = sum(slides, RunningSum())
        if together.count < MIN_PATCHES:
            return None
        distances = {name: test.distance(together) for name, (test,) in self._tests.items()}
        nearest = min(distances, key=distances.__getitem__, default=site)
        is_clear = nearest != site and distances[nearest] < min(distances.get(site, 1), 1) / 2
        return nearest if is_clear else None

    def _check(self, site: str, slide: RunningSum) -> SlideCheck:
        if not slide.count and not slide.background:
            found = [Change("background", 1.0, "no tissue")]
            return SlideCheck(
                quality="unusable", causes=["background"], changes=found, message="No tissue."
            )
        test, distance = self._nearest(site, slide)
        if distance <= 1 and slide.count < MIN_PATCHES:
            return SlideCheck(message=f"Not checked: it has under {MIN_PATCHES} tissue patches.")
        if distance > 1 or site in self.sites:
            return test.check(slide, is_unusable=distance > 1)
        nearest = min((test.strict for test in self._others), key=lambda t: t.distance(slide))
        check = nearest.check(slide, is_unusable=False)
        message = check.message and f"{check.message} {messages.NOT_CALIBRATED}"
        return replace(check, distance=distance, message=message)

    def _measure(self, site: str, slide: RunningSum) -> tuple[SlideTest, float]:
        tests = self._tests.get(site, self._others)
        return min(((test, test.distance(slide)) for test in tests), key=itemgetter(1))

    def _without_rescanned(self, site: str, window: Window) -> dict[WindowSlide, float]:
        """Measure each slide, but for an unusable one whose id has come again with a sound scan."""
        measured = list(enumerate((s, self._nearest(site, s.sums)[1]) for s in window.slides))
        sound = {s.id: at for at, (s, far) in measured if 0 < far <= 1 and s.id != ANONYMOUS}
        return {s: far for at, (s, far) in measured if far <= 1 or at > sound.get(s.id, -1)}

    def _slow_check(
        self, site: str, slides: Sequence[WindowSlide], *, is_warm: bool
    ) -> tuple[DriftReport, list[WindowSlide]]:
        """Return what the slides' mean says, and those that carry its drift, if it has any."""
        report = DriftReport(site=site, state="warming_up")
        if not slides:
            return report, []
        sums, own = [slide.sums for slide in slides], self._calibration.of(site)
        has_ids = all(slide.id != ANONYMOUS for slide in slides)
        against = partial(WindowTest, sums, self._calibration.anomalies, self._rate, has_ids)
        tests = list(map(against, [own.reference] if site in self.sites else self._known))
        majority = (1 + self._rate) / 2  # No window with more flags is normal, however small.
        is_mostly_flagged = tests[0].flagged > majority
        if is_mostly_flagged and site not in self.sites:
            # With no threshold of the site's own, so many flags are no evidence of a lesion. They
            # must not excuse the very shift that caused them.
            tests = [against(known, allows_lesions=False) for known in self._known]
        test = min(tests, key=lambda t: max(s.value / s.threshold for s in t.signals.values()))
        flags = test.anomaly_rate(own)
        if is_slide_sized := sum(slide.count for slide in sums) >= RUN_PATCHES:
            flags = replace(flags, threshold=min(flags.threshold, majority))
        signals = test.signals | {"anomaly_rate": flags}
        causes = [name for name, signal in signals.items() if is_warm and signal.is_over]
        if not is_warm and is_mostly_flagged and is_slide_sized:
            causes = ["anomaly_rate"]
        report = replace(report, causes=causes, basis=test.basis, signals=signals)
        if causes and causes[0] in test.signals:
            changes = test.changes(test.flagged) if causes[0] == "acquisition" else [OTHER_TISSUE]
            carries = test.shares_of_shift(causes[0]) > _SHIFTED_SHARE
            return replace(report, changes=changes), list(compress(slides, carries))
        if is_warm and test.lesions:  # A move that was put down to lesions is still named.
            strict = against(test.reference, allows_lesions=False)
            if strict.signals["acquisition"].is_over:
                return replace(report, changes=strict.changes(flagged=0)), []
        return report, []


def _remembered(judge: Callable[[str, RunningSum], T]) -> Callable[[str, RunningSum], T]:
    """Cache a function of a site and a slide by the value of the slide's sum, which may grow."""

    @lru_cache(maxsize=2048)
    def by_value(site: str, count: int, total: bytes, background: int) -> T:
        return judge(site, RunningSum(count, np.frombuffer(total), background))

    return lambda site, slide: by_value(
        site, slide.count, slide.total.astype(np.float64).tobytes(), slide.background
    )


def _iso_time(seconds: float | None) -> str | None:
    """Write a Unix time in ISO 8601, or give None for an unknown one."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def _small_slides_together(slides: Sequence[WindowSlide]) -> WindowSlide | None:
    """Join slides too small to check alone, since an id for each patch would hide any fault."""
    small = [slide for slide in slides if slide.sums.count + slide.sums.background < MIN_PATCHES]
    sums = sum((slide.sums for slide in small), RunningSum())
    if sums.count + sums.background < 2 * MIN_PATCHES:
        return None
    first, last = small[0], small[-1]
    return WindowSlide(ANONYMOUS, sums, first.first_seen, last.last_seen, first.first_patch)


def _commonest_changes(slides: Sequence[SlideReport]) -> list[Change]:
    """The median change of each kind, the commonest kind first, and rare ones left out."""
    kinds: dict[str, list[Change]] = {}
    for change in (change for slide in slides for change in slide.changes):
        kinds.setdefault(change.name, []).append(change)
    ranked = sorted(kinds.values(), key=len, reverse=True)
    return [
        sorted(kind, key=lambda change: change.amount or 0)[len(kind) // 2]
        for kind in ranked
        if 3 * len(kind) > len(ranked[0])
    ]
