"""A bundle's detector, as torch has it. Nothing is downloaded, and nothing is unpickled."""

import safetensors.torch

from pcir.bundle import WEIGHTS, Bundle
from pcir.errors import BundleError
from pcir_training.detectors import DETECTORS, Registration
from pcir_training.detectors.base import Detector
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.encoders import Encoder


def restore_detector(bundle: Bundle) -> Detector:
    """Rebuild the detector from a bundle's weights, in eval mode on the CPU."""
    metadata = bundle.metadata
    if WEIGHTS not in metadata.files or "backbone" not in metadata.options:
        raise BundleError(
            f"{bundle.path} holds a graph without its weights, as an imported model does, and "
            "TensorRT needs them. The cuda runtime does not."
        )
    name, encoder = metadata.options["backbone"], metadata.options.get("encoder")
    recorded = Encoder(**encoder) if encoder else None
    backbone = Backbone(name, metadata.input_size, restoring=True, recorded=recorded)
    site_count = sum(counts.fitted > 0 for counts in metadata.data.sites.values())
    # Only an installed module is imported, and not one that a bundle brought to this folder.
    kind = DETECTORS.get(metadata.detector, Registration(metadata.detector, {})).load()
    detector = kind(backbone, site_count)
    try:
        detector.load_state_dict(safetensors.torch.load(bundle.read(WEIGHTS)))
    except (RuntimeError, KeyError) as error:
        raise BundleError(
            f"The weights in {bundle.path} do not fit this version's {metadata.detector}. Use pcir "
            f"{metadata.versions.get('pcir', 'as it was then')}, or train a new bundle."
        ) from error
    return detector.eval()
