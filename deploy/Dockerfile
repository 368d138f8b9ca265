# From the repository's root: docker build --file deploy/Dockerfile --tag neuron-synapse .

# Debian 13, because Z3's only wheel for arm64 needs glibc 2.38.
FROM python:3.15-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY neuron_core neuron_core
COPY solvers solvers
COPY synapse_workers synapse_workers
COPY lantern lantern
RUN python -m venv /opt/synapse \
    && /opt/synapse/bin/pip install --no-cache-dir --constraint constraints.txt '.[anthropic,gemini,otel]'

FROM python:3.15-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap minizinc swi-prolog-nox tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home synapse
COPY --from=build /opt/synapse /opt/synapse
COPY examples /workflows
ENV PATH=/opt/synapse/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /workflows
# A numeric id, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# PID 1 must reap the solver processes that are killed on a timeout.
ENTRYPOINT ["tini", "--"]
CMD ["synapse", "--help"]
