# Targets: cpu (the default), cuda, tensorrt and train. See docs/deployment.md.
#
# The GPU targets take CUDA from wheels and the driver from the host, so all share one base.
# tests/deploy/test_image.py runs the cpu target's commands without a container engine.

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/pcir/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/pcir
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY models models
COPY training training
COPY serving serving
COPY cli cli

FROM source AS install-cpu
RUN pip install --constraint constraints.txt ".[cpu,postgres,s3,slides]"

FROM source AS install-cuda
RUN pip install --constraint constraints.txt ".[gpu,postgres,s3,slides]" \
    "onnxruntime-gpu[cuda,cudnn]"

FROM source AS install-tensorrt
RUN pip install --constraint constraints.txt ".[cpu,tensorrt,postgres,s3,slides]"

FROM source AS install-train
RUN pip install --constraint constraints.txt ".[cpu,train,s3,slides]"

FROM base AS unprivileged
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/pcir pcir
ENV HOME=/var/lib/pcir
WORKDIR /var/lib/pcir
# A number, as Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
ENTRYPOINT ["pcir"]

FROM unprivileged AS server
ENV PCIR_BUNDLE=/models/current PCIR_STATE=/var/lib/pcir/state PCIR_HOST=0.0.0.0 PCIR_PORT=3000
# A clone made under a strict umask would give a file that only root can read.
COPY --chmod=644 deploy/healthcheck.py /opt/healthcheck.py
EXPOSE 3000
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m CMD ["python", "/opt/healthcheck.py"]
CMD ["serve"]

FROM unprivileged AS train
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-train /opt/pcir /opt/pcir
CMD ["train", "--help"]

# Naming the runtime makes a missing GPU stop the start, where `auto` would serve from the CPU.
FROM server AS cuda
ENV PCIR_RUNTIME=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-cuda /opt/pcir /opt/pcir

FROM server AS tensorrt
ENV PCIR_RUNTIME=tensorrt NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-tensorrt /opt/pcir /opt/pcir

FROM server AS cpu
COPY --from=install-cpu /opt/pcir /opt/pcir
