# Build from the root of the checkout. See docs/guides/deploy.md.
#
#   docker build -f launch/Dockerfile -t baton:0.1.0 .
#   docker build -f launch/Dockerfile -t baton:0.1.0-cpu --build-arg BASE=cpu .
#   docker build -f launch/Dockerfile -t baton:0.1.0-runpod --target runpod .

# `trtllm` or `cpu`: the stage to build on.
ARG BASE=trtllm
ARG TRTLLM_IMAGE=nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc29
ARG CPU_IMAGE=python:3.12-slim


# Each base leaves a requirements.txt, with the versions that pip must keep to.
FROM ${TRTLLM_IMAGE} AS trtllm
# Dynamo's operator starts a worker that spans pods over ssh, with host keys of its own.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-server librdmacm1 rdma-core \
    && mkdir -p /run/sshd \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
COPY constraints-trtllm.txt launch/prepare-trtllm-image.sh /opt/baton/
RUN bash /opt/baton/prepare-trtllm-image.sh
ENV PATH=/opt/baton/mpi/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/baton/mpi/lib:${LD_LIBRARY_PATH} \
    OPAL_PREFIX=/opt/baton/mpi \
    PIP_BREAK_SYSTEM_PACKAGES=1


FROM ${CPU_IMAGE} AS cpu
COPY constraints.txt /opt/baton/
# PyPI's build of PyTorch would bring gigabytes of CUDA libraries.
RUN python3 -m pip install --no-cache-dir --constraint /opt/baton/constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu torch \
    && echo "--constraint constraints.txt" >/opt/baton/requirements.txt


FROM ${BASE} AS installed
WORKDIR /opt/baton
COPY pyproject.toml README.md LICENSE ./
COPY components components
COPY graphs graphs
COPY configs configs
RUN python3 -m pip install --no-cache-dir --requirement requirements.txt . \
    && useradd --create-home --uid 10001 baton
ENV PYTHONUNBUFFERED=1


# It stays root, which owns RunPod's network volume.
FROM installed AS runpod
RUN python3 -m pip install --no-cache-dir --requirement requirements.txt '.[runpod]'
CMD ["python3", "-m", "baton.gateways.runpod"]


FROM installed AS serve
USER 10001
ENV HOME=/home/baton
EXPOSE 8000
CMD ["baton", "up", "disagg", "--set", "frontend.host=0.0.0.0"]
