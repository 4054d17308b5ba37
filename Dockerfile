# docker build -t reins .                           for a CPU
# docker build -t reins --build-arg TORCH=cuda .    for an NVIDIA GPU
ARG TORCH=cpu

FROM python:3.11-slim-bookworm AS cpu

# torch brings the CUDA libraries, and the host brings the driver. Triton compiles a C extension when it first runs.
FROM cpu AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM ${TORCH} AS reins
ARG TORCH
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source

# The dependencies have layers of their own, so a change to the code does not install them again.
# pip needs README.md and templates/ to exist before it can read the dependencies, but they may be empty.
COPY pyproject.toml constraints.txt ./
COPY scripts scripts
RUN python scripts/prepare_venv.py /opt/reins --torch="$TORCH"
RUN touch README.md && mkdir templates \
    && /opt/reins/bin/pip install --constraint constraints.txt --only-deps \
    ".[sign-on,tracing$(echo ",$TORCH" | grep cuda)]"

COPY README.md ./
COPY platform platform
COPY inference inference
COPY requests_app requests_app
COPY templates templates
RUN /opt/reins/bin/pip install --no-deps .

# Everything that Reins writes is in this volume: its records, downloaded models and compiled kernels.
RUN useradd --uid 10001 --home-dir /data --create-home reins
ENV PATH=/opt/reins/bin:$PATH \
    HOME=/data \
    REINS_DATA_DIR=/data/reins \
    HF_HOME=/data/huggingface \
    NUMBA_CACHE_DIR=/data/numba \
    TORCHINDUCTOR_CACHE_DIR=/data/inductor \
    TRITON_CACHE_DIR=/data/triton
USER 10001
WORKDIR /data
VOLUME /data

EXPOSE 8000
# /health would also fail while a model loads or every engine is paused, and a restart helps with neither.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client; c = http.client.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/health/live'); assert c.getresponse().status == 200"]
ENTRYPOINT ["reins"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
