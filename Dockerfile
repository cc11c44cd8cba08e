# docker build --tag foldline .
# Add --build-arg FEATURES=gcs,azure for those stores.

FROM rust:1.100-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake g++ libssl-dev make pkg-config zlib1g-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
ARG FEATURES=""
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin foldline --features "$FEATURES" \
    && install --strip target/release/foldline /usr/local/bin/foldline

# The same release of Debian, since the executable links its OpenSSL and zlib.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 foldline \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home --shell /usr/sbin/nologin foldline \
    && install --directory --owner 10001 --group 10001 /data
COPY --from=build /usr/local/bin/foldline /usr/local/bin/foldline
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["foldline"]
CMD ["--help"]
