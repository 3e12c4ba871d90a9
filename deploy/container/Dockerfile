# From the checkout's root: docker build -f deploy/container/Dockerfile -t blastwall .
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package blastwall

FROM debian:trixie-slim
COPY images/host-packages.txt /tmp/
RUN apt-get update \
    && xargs apt-get install --yes --no-install-recommends </tmp/host-packages.txt \
    && rm -rf /var/lib/apt/lists/* /tmp/host-packages.txt
COPY --from=build /source/target/release/blastwall /usr/bin/blastwall
# The guest images need mounts, which a container build lacks. So a node's first start builds them, in its state directory.
EXPOSE 7420 7421 7422 7430
ENTRYPOINT ["blastwall"]
CMD ["serve"]
