ARG VLLM_VERSION=0.36.0
ARG BASE_IMAGE=vllm/vllm-openai:v${VLLM_VERSION}
# With --target as-root, the image stands in for vLLM's: the same user, home, folder and defaults.
FROM ${BASE_IMAGE} AS as-root

WORKDIR /opt/endturn
COPY pyproject.toml README.md LICENSE docker/healthcheck.py ./
COPY server server
# The pin keeps the base's own vLLM, even a nightly build that our vllm extra would refuse,
# and holds the packages that we share to its ranges.
# Unlike pip, uv honours the image's override of the NCCL version.
RUN version=$(python3 -c "from importlib.metadata import version; print(version('vllm'))") \
    && uv pip install --system --no-cache ".[audio,otel,postgres]" "vllm==${version}"

# The base image's own, which holds examples/ and its chat templates.
WORKDIR /vllm-workspace
# With the engine named, a container that was given no GPU fails instead of serving slowly.
ENV ENDTURN_ENGINE=vllm \
    ENDTURN_DEFAULT_HOST=0.0.0.0 \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1
ENTRYPOINT ["endturn", "serve"]

FROM as-root
# Relative paths may be written to as well. A volume for --state-dir takes its owner from the image.
RUN chmod g+w /vllm-workspace \
    && install -d -o 2000 -g 0 -m 770 /var/lib/endturn
# The base image's unprivileged user, by number so that Kubernetes can tell that it is not root.
USER 2000:0
# Triton and TileLang would keep their kernels outside the volume, and compile them again
# in each new container.
ENV HOME=/home/vllm \
    TRITON_HOME=/home/vllm/.cache \
    TILELANG_CACHE_DIR=/home/vllm/.cache/tilelang \
    ENDTURN_HOST=0.0.0.0 \
    ENDTURN_PORT=8000

# Weights, and compiled graphs and kernels.
VOLUME /home/vllm/.cache
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["python3", "/opt/endturn/healthcheck.py"]
