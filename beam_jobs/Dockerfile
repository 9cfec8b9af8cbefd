# The image of Dataflow's workers: CUDA and no torch. From the repository's root:
#
#   docker build --file beam_jobs/Dockerfile --build-arg PYTHON_VERSION=3.11 \
#     --build-arg BEAM_VERSION=2.78.0 --tag IMAGE:beam-2.78.0 .
#
# The launcher must have the same Python minor version and the same Beam. It reads the image's Beam
# from the tag.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam

FROM python:${PYTHON_VERSION}-slim
WORKDIR /opt/dien-batch

# CUDA and cuDNN come as the wheels that this ONNX Runtime asks for, so they always match it.
# CUDA 13 needs driver 580 or newer. For an older one, add --build-arg CUDA=12.
ARG CUDA=13
ARG BEAM_VERSION
COPY constraints.txt beam_jobs/cuda${CUDA}-constraints.txt beam_jobs/worker-requirements.txt ./
# Another Beam than the tested one may need other versions of its own libraries.
RUN grep -v '^onnxruntime' constraints.txt > shared-constraints.txt \
    && pip install --no-cache-dir \
    --constraint shared-constraints.txt --constraint cuda${CUDA}-constraints.txt \
    --requirement worker-requirements.txt "onnxruntime-gpu[cuda,cudnn]" \
    && pip install --no-cache-dir "apache-beam[gcp]==${BEAM_VERSION}"

COPY pyproject.toml README.md LICENSE source/
COPY dien_batch source/dien_batch
RUN pip install --no-cache-dir --no-deps ./source && rm -r source

# Dataflow mounts the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV ORT_DISABLE_TELEMETRY=1
# Beam keeps every core busy, so NumPy needs no threads of its own.
ENV OPENBLAS_NUM_THREADS=1
# Use the packages above as they are, and not from a new virtual environment.
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1

COPY --from=beam /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
