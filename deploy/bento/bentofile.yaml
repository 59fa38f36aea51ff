# From the root of a clone: pcir store BUNDLE && bentoml build -f deploy/bento/bentofile.yaml
service: pcir_serving.service:Pcir
description: Anomaly detection for histology. Research software, not a medical device.
models:
  - tag: pcir:latest
    alias: bundle  # The service loads the model by this name.
include:
  - /pyproject.toml
  - /constraints.txt
  - /README.md
  - /LICENSE
  - /models/
  - /training/
  - /serving/
  - /cli/
exclude: [__pycache__/]
python:
  packages:
    - --constraint ../../src/constraints.txt  # As seen from env/python in the Bento.
    - pcir[cpu] @ ./
envs:
  - {name: BENTOML_DO_NOT_TRACK, value: "True"}
