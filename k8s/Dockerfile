# From the repository's root: docker build -f k8s/Dockerfile -t gpt2-serve:0.3.0 .
FROM python:3.11-slim

# Triton builds its launchers with gcc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's default wheel brings Triton and gigabytes of CUDA, so it has a layer of its own.
# For the CPU or another CUDA, set this to PyTorch's index for that build. Only torch itself comes from there.
ARG TORCH_INDEX_URL=""

COPY constraints.txt /src/

RUN pip install --no-cache-dir --constraint /src/constraints.txt \
    --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && pip install --no-cache-dir --constraint /src/constraints.txt torch

COPY pyproject.toml README.md LICENSE /src/
COPY gpt2_serve /src/gpt2_serve
COPY deployments /src/deployments

# Without ray_bootstrap_config.yaml, Ray asks the cloud providers' metadata addresses where it is running.
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[postgres]" \
    && useradd --create-home --no-log-init --uid 1000 ray \
    && install -d -o ray -g ray /models \
    && echo 'provider: {type: local}' >/home/ray/ray_bootstrap_config.yaml

USER 1000:1000

WORKDIR /home/ray

# GKE only mounts the driver, in these folders. NVIDIA_VISIBLE_DEVICES would give every pod all the cards.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib NVIDIA_DRIVER_CAPABILITIES=compute,utility

# No such scheme, so the report that statistics are off fails before it connects.
ENV HF_HOME=/models HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
