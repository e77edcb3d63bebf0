# An alternative to kafka.yaml, and so not in the integ profile. Redpanda is under the Business Source License.
services:
  redpanda:
    image: ${SEAMKIT_REDPANDA_IMAGE:-redpandadata/redpanda:v26.2.7@sha256:43545ee03966431f5451e0b3c1e651b39fbe3eb383360220311021f50133b649}
    profiles: [redpanda]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command:
      - redpanda
      - start
      - --mode=dev-container
      - --smp=1
      - --default-log-level=warn
      - --kafka-addr=internal://0.0.0.0:9092,host://0.0.0.0:19092
      - --advertise-kafka-addr=internal://${SEAMKIT_REDPANDA_HOSTNAME:-redpanda}:9092,host://${SEAMKIT_REDPANDA_ADDRESS:-127.0.0.1}:${SEAMKIT_REDPANDA_PORT:-19093}
      # Dev mode would create any topic that a client misspells.
      - --set
      - redpanda.auto_create_topics_enabled=false
      # Redpanda's names for the settings that kafka.yaml has. A test may use a short session timeout,
      # and date its records as it likes.
      - --set
      - redpanda.group_min_session_timeout_ms=500
      - --set
      - redpanda.group_initial_rebalance_delay=0
      - --set
      - redpanda.log_retention_ms=-1
      - --set
      - redpanda.log_message_timestamp_after_max_ms=4611686018427
      - --set
      - redpanda.data_directory=/redpanda-data
    # Podman refuses `uid=`, and some runtimes ignore the mode over a folder that the image has.
    tmpfs: ["/redpanda-data:mode=1777"]
    healthcheck:
      test: [CMD, rpk, cluster, health, --exit-when-healthy]
      interval: 1s
      timeout: 10s
      retries: 120

  redpanda-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [redpanda]
    command: ["TCP-LISTEN:19092,fork,reuseaddr,nodelay,backlog=128", "TCP:redpanda:19092,nodelay"]
    ports: ["127.0.0.1:${SEAMKIT_REDPANDA_PORT:-19093}:19092"]
