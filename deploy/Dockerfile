# From the repository's root:
#   docker build -f deploy/Dockerfile -t lastword:cpu .
#   docker build -f deploy/Dockerfile -t lastword:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM ubuntu:24.04 AS cpu-tools
FROM ubuntu:24.04 AS cpu-runtime

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cuda-tools
# The driver's library is absent until the container runs.
ENV DEVICE_OPTIONS="-DGGML_CUDA=ON -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined"
# llama.cpp's default list, with native code added for the A100 (80) and the H100 (90). A GPU that has only
# virtual code compiles it when a worker first starts.
ARG CUDA_ARCHITECTURES="50-virtual;61-virtual;70-virtual;75-virtual;80;86-real;89-real;90;120a-real"
ENV DEVICE_OPTIONS="${DEVICE_OPTIONS} -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}"
FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04 AS cuda-runtime

# hadolint ignore=DL3006
FROM ${DEVICE}-tools AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates git python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/lastword
# For any x86-64 with AVX2 and a range of GPU generations, whatever machine builds the image.
ARG CPU_OPTIONS="-DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
ENV CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF ${CPU_OPTIONS} ${DEVICE_OPTIONS}"
WORKDIR /source
# The long compile has a layer of its own, which a change to the source leaves alone.
COPY setup.cfg .
RUN /opt/lastword/bin/pip install --no-cache-dir "$(grep -o 'llama-cpp-python==.*' setup.cfg)"
COPY . .
RUN /opt/lastword/bin/pip install --no-cache-dir .

# hadolint ignore=DL3006
FROM ${DEVICE}-runtime
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 lastword \
    && install -d -o lastword /cache
COPY --from=build /opt/lastword /opt/lastword
# On this address the server refuses to start without LASTWORD_API_KEY or LASTWORD_KEYS_FILE.
ENV PATH=/opt/lastword/bin:$PATH LASTWORD_HOST=0.0.0.0 XDG_CACHE_HOME=/cache CUDA_CACHE_PATH=/cache/cuda
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["curl", "-fsS", "http://127.0.0.1:8000/ready"]
ENTRYPOINT ["lastword"]
CMD ["serve"]
