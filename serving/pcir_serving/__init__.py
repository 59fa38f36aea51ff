"""The REST service: routes, batching, metrics and stored state. `pcir serve` starts it."""

import os

# Before any module here imports BentoML, which otherwise reports usage. "1" would do nothing.
os.environ["BENTOML_DO_NOT_TRACK"] = "True"
