# podman build --target cpu|cuda|sycl -t weft .
# Each image runs under any user id, with a read-only root and a writable /tmp.

ARG CPU_BASE=debian:12-slim
ARG CUDA_BUILD=nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04
ARG SYCL_BUILD=intel/oneapi-basekit:2025.3.2-0-devel-ubuntu24.04
ARG SYCL_BASE=intel/oneapi-runtime:2025.3.1-0-devel-ubuntu24.04

FROM $CUDA_BUILD AS cuda-build
COPY . /weft
RUN /weft/run package

FROM $CUDA_BASE AS cuda
RUN --mount=type=bind,from=cuda-build,source=/weft,target=/weft /weft/scripts/image.sh /weft/build/packages/*.deb
ENV HOME=/tmp
USER 1000
WORKDIR /work
ENTRYPOINT ["weft"]

FROM $SYCL_BUILD AS sycl-build
COPY . /weft
# Intel's MPI comes first on this image's paths, and the pods start Open MPI.
RUN MPI_HOME=/usr I_MPI_ROOT= /weft/run package

FROM $SYCL_BASE AS sycl
RUN --mount=type=bind,from=sycl-build,source=/weft,target=/weft /weft/scripts/image.sh /weft/build/packages/*.deb
ENV HOME=/tmp PATH=/usr/bin:$PATH
USER 1000
WORKDIR /work
ENTRYPOINT ["weft"]

FROM $CPU_BASE AS cpu-build
COPY . /weft
RUN /weft/run package

FROM $CPU_BASE AS cpu
RUN --mount=type=bind,from=cpu-build,source=/weft,target=/weft /weft/scripts/image.sh /weft/build/packages/*.deb
ENV HOME=/tmp
USER 1000
WORKDIR /work
ENTRYPOINT ["weft"]
