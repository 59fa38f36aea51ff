"""A drift report's figures as sentences: what is wrong, and what to do."""

from pcir.drift.changes import in_words
from pcir.drift.report import DriftReport, SlideReport
from pcir.drift.window import RUN_PATCHES, WINDOW_SLIDES

NOT_CALIBRATED = (
    "This site is not calibrated, so it is compared with the training sites. "
    "Calibrate the model on its slides."
)
BEHIND_ALARM = "It is one of the slides whose shift put the site in drift."
_NAMED_SLIDES = 3
_LISTED_SLIDES = 40
_STAIN = "Ask the laboratory about its staining, and calibrate again if the change is meant."
_ADVICE = {
    "haematoxylin": _STAIN,
    "eosin": _STAIN,
    "brightness": "Check the scanner's lamp, white balance and colour profile.",
    "sharpness": "Check the focus, the JPEG quality and the µm per pixel.",
    "colour": "Check the site name, the colour profile, and that the patches are sent as RGB.",
    "tissue": "Check the organ, the magnification and the site name of what is being sent.",
    "background": "Check for blank or washed-out scans, and that tissue is what is being cut.",
}


def explain(report: DriftReport, *, finished: bool) -> str | None:
    """Write a report's message. It is None if there is nothing to say."""
    sentences = [] if report.calibrated else [NOT_CALIBRATED]
    if report.state == "drift":
        sentences.append(_alarm(report))
        if other := report.resembles:
            sentences.append(f'It looks like tissue from "{other}". Check the site name.')
        elif report.calibrated:
            sentences.append(_ADVICE[report.changes[0].name])
    elif report.state == "elevated":
        sentences.append(
            f"{report.signals['anomaly_rate'].value:.0%} of tissue is flagged. Unless these slides "
            "hold that much tumour, the threshold does not fit them, and the flags mean little "
            f"until the site is calibrated{' again' if report.calibrated else ''}."
        )
    elif missing := _missing(report):
        who = "A mild shift could pass unseen: finding one" if finished else "The window"
        sentences.append(f"{who} needs {missing}.")
        if "slide" in report.signals:
            sentences.append("No single slide is grossly wrong.")
    if report.changes and report.state != "drift":
        sentences.append(
            f"If these slides are normal, the site has shifted: {in_words(report.changes)}. "
            "Tumour can look the same, so this raises no alarm."
        )
    return " ".join(sentences) or None


def report_lines(report: DriftReport) -> list[str]:
    """Write a report for a terminal."""
    figures = (f"; {n} {s.value:.3g} (limit {s.threshold:.3g})" for n, s in report.signals.items())
    lines = [f"{report.site}: {report.state}{''.join(figures)}"]
    if report.message:
        lines.append(f"  {report.message}")
    unusable = [slide for slide in report.bad_slides if slide.quality == "unusable"]
    lines += [f"  {_label(one)}: {in_words(one.changes)}" for one in unusable[:_LISTED_SLIDES]]
    if len(unusable) > _LISTED_SLIDES:
        lines.append(f"  The provenance file lists the other {len(unusable) - _LISTED_SLIDES}.")
    return lines


def _label(slide: SlideReport) -> str:
    """Name a slide by the best that is known of it."""
    if slide.slide:
        return f"{slide.slide} of patient {slide.patient}" if slide.patient else slide.slide
    if slide.patient:
        return f"patient {slide.patient}"
    if slide.hash:
        return f"#{slide.hash}"
    start = f" from {slide.first_patch}" if slide.first_patch else ""
    return f"{slide.patches + slide.background} patches{start}"


def _alarm(report: DriftReport) -> str:
    slides, since = report.bad_slides, f" since {report.since}" if report.since else ""
    names = [_label(slide) for slide in slides[:_NAMED_SLIDES]]
    more = f" and {len(slides) - len(names)} more" if len(slides) > len(names) else ""
    which = f"{len(slides)} of {report.slides} slide{'s' * (report.slides != 1)}"
    which += f" ({', '.join(names)}{more})"
    if all(slide.quality == "unusable" for slide in slides):
        return f"Unusable{since}: {which}, with {in_words(report.changes)}."
    return f"Shifted{since}: {in_words(report.changes)} on average, mostly in {which}."


def _missing(report: DriftReport) -> str:
    needs = []
    if (slides := WINDOW_SLIDES - report.slides) > 0:
        runs = f" (without ids, {RUN_PATCHES} patches count as one)" * (report.basis == "patches")
        needs.append(f"{slides} more slide{'s' * (slides > 1)}{runs}")
    if (patches := RUN_PATCHES - report.patches) > 0:
        needs.append(f"{patches} more tissue patch{'es' * (patches > 1)}")
    return " and ".join(needs)
