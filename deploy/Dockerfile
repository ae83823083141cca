# An image with the server, Python and Node. docs/deploy.md says how to run it.
#
#   docker build --file deploy/Dockerfile --tag handler:0.1.0 .

FROM node:24-trixie-slim AS node

FROM rust:1.95-trixie AS build
# The build fetches three of its archives with npm.
COPY --from=node /usr/local/ /usr/local/
WORKDIR /source
COPY . .
RUN ["cargo", "install", "--locked", "--path", "host/cli", "--root", "/built"]

# `--build-context binary=DIR` replaces this stage with a folder that holds `handler`, so that nothing is compiled.
FROM scratch AS binary
COPY --from=build /built/bin/handler /handler

FROM python:3.14-slim-trixie
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm/ /usr/local/lib/node_modules/npm/
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && groupadd --gid 10001 handler \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /tmp/home handler \
    # A new volume takes its owner from the folder that it covers, and would otherwise be root's.
    && install -d -o handler -g handler /var/cache/handler /var/lib/handler \
    # The base image has no bytecode, and neither a call nor a read-only root could keep any.
    && python3 -m compileall -q -j 0 -x '/(test|idle_test)/' /usr/local/lib/python3.14
COPY --from=binary --chmod=755 /handler /usr/local/bin/handler
COPY --chmod=755 deploy/handler-probe /usr/local/bin/handler-probe

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The server needs to write only to /tmp. The drain fits within the 10 s that `docker stop` allows by default.
ENV HOME=/tmp/home \
    HANDLER_CACHE_DIR=/var/cache/handler \
    HANDLER_SERVE_DATA=/tmp/data \
    HANDLER_SERVE_LISTEN=0.0.0.0:8194 \
    HANDLER_SERVE_DRAIN_TIMEOUT=7s
# Builds the WASI engines, for which the first call in each container would otherwise wait.
RUN ["handler", "warm"]

EXPOSE 8194
HEALTHCHECK --interval=30s --timeout=20s --start-period=60s CMD ["handler-probe", "/v1/check"]
ENTRYPOINT ["handler"]
CMD ["serve"]
