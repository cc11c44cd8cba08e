# Kafka and an S3 store for trying Foldline, on loopback only. `down` discards their data.
#
#   docker compose --file configs/compose.yaml up --wait
#   export AWS_ACCESS_KEY_ID=foldline AWS_SECRET_ACCESS_KEY=foldline-dummy AWS_REGION=us-east-1
#   export AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_ALLOW_HTTP=true
#
# The health checks create the topic `wallets` and the bucket `foldline`, so both exist once `up --wait` returns.
name: foldline

services:
  kafka:
    image: apache/kafka:4.1.1
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_RETENTION_MS: -1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: >-
        test -f /tmp/created || { /opt/kafka/bin/kafka-topics.sh --bootstrap-server 127.0.0.1:9092
        --create --if-not-exists --topic wallets --partitions 4 && touch /tmp/created; }
      interval: 3s
      timeout: 30s
      retries: 20

  minio:
    image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
    command: server /data
    ports: ["127.0.0.1:9000:9000"]
    environment:
      MINIO_ROOT_USER: foldline
      MINIO_ROOT_PASSWORD: foldline-dummy
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
      MC_HOST_store: http://foldline:foldline-dummy@127.0.0.1:9000
    healthcheck:
      test: mc mb --ignore-existing store/foldline
      interval: 3s
      timeout: 10s
      retries: 20
