# The image that projects extend with their handlers: docker build -t rolemesh:0.2.0 .
FROM python:3.13-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.13-slim AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home rolemesh \
 && install -d -o rolemesh -g rolemesh /data
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[a2a,anthropic,google,oidc,postgres]"
ENV PYTHONUNBUFFERED=1
WORKDIR /app
USER 10001:10001
EXPOSE 9100
# tini passes SIGTERM on, and reaps the processes that handlers and MCP servers leave behind.
ENTRYPOINT ["tini", "--"]
CMD ["rolemesh", "--help"]

# This image holds the support example, which docker-compose.yml runs.
FROM base AS support
COPY --chown=10001:10001 examples/support /app
# One role writes the order book and another reads it, so it goes on the volume that the workers share.
USER root
RUN ln -s /data/refunds.db /app/refunds.db
USER 10001:10001

FROM base
