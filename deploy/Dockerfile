# From the repository's root: docker build --file deploy/Dockerfile --tag kubebus:0.1.0 .
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${RUST_IMAGE} AS build
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package kubebus
# The binary, the libraries that it loads, and the public authorities for TLS to NATS and to a collector.
RUN install -D target/release/kubebus /image/usr/local/bin/kubebus \
 && ldd target/release/kubebus | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory=/image \
 && cp --parents --dereference /etc/ssl/certs/ca-certificates.crt /image \
 && cp LICENSE /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/kubebus"]
