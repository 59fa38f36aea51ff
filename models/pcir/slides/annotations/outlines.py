"""The one record that every format of annotations is read into."""

# The classes that `pcir slide` gives its tiles and regions.
FLAGGED, NOT_FLAGGED, ARTEFACT = "Flagged", "Not flagged", "Artefact"
