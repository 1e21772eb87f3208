# From the repository's root:
#   docker build -f cluster/Dockerfile -t YOUR-REGISTRY/raydialog:0.3.0 .
#   docker build -f cluster/Dockerfile -t YOUR-REGISTRY/raydialog:0.3.0-gpu --build-arg GPU=1 .
FROM python:3.14-slim
ARG GPU=

# The launcher's head reaches its workers with ssh and rsync, and KubeRay's probes use wget.
# On CUDA, torch runs some operations with Triton, which needs a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget ${GPU:+gcc libc6-dev} \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
ENV PIP_NO_CACHE_DIR=1
# PyPI's torch is built for CUDA, and is several gigabytes larger.
RUN if [ -n "$GPU" ]; then pip install -c /src/constraints.txt torch; else \
    pip install -c /src/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch; fi

COPY pyproject.toml README.md /src/
COPY raydialog /src/raydialog
COPY tune_configs /src/tune_configs
RUN pip install -c /src/constraints.txt "/src[cloud,mlflow,optuna,trackio,wandb]"

# Where Google's Kubernetes mounts the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAYDIALOG_DATA=/data
