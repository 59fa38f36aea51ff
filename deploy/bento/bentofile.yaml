# Read by build.sh, which puts the bundle, pcir's wheel and requirements.txt beside it.
service: pcir_serving.service:Pcir
description: Anomaly detection for histology. Research software, not a medical device.
include: [bundle/, wheels/]
python:
  requirements_txt: requirements.txt
envs:
  - {name: BENTOML_DO_NOT_TRACK, value: "True"}
