# From the repository's root: docker build -f deploy/Dockerfile -t oomwatch:local .
# There is no CUDA here: NVIDIA's container runtime mounts the driver's own NVML library.
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY oomwatch oomwatch
RUN python -m venv --without-pip /opt/oomwatch \
    && pip --python /opt/oomwatch/bin/python install --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/oomwatch /opt/oomwatch
# The base image has no bytecode for the standard library, and a read-only container would compile it at every start.
RUN install -d -m 700 -o 65532 -g 65532 /var/lib/oomwatch \
    && /opt/oomwatch/bin/python -c "import oomwatch.cli.watch, oomwatch.daemon.service, oomwatch.sources.kubernetes"
ENV PATH=/opt/oomwatch/bin:$PATH \
    HOME=/var/lib/oomwatch \
    TMPDIR=/var/lib/oomwatch \
    OOMWATCH_DATA_DIR=/var/lib/oomwatch \
    OOMWATCH_LISTEN=0.0.0.0:9877 \
    NVIDIA_DRIVER_CAPABILITIES=utility
USER 65532:65532
EXPOSE 9877
ENTRYPOINT ["oomwatch"]
CMD ["watch"]
