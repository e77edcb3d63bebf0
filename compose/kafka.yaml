services:
  kafka:
    image: ${SEAMKIT_KAFKA_IMAGE:-apache/kafka:4.4.0@sha256:833b867a9585a141da455dc2b57431c65cbccb27f11c91f694444cca9f777e0f}
    profiles: [integ, kafka]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    # One property here discards all of the image's own, so the whole single-node set follows.
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:9092,HOST://:19092,CONTROLLER://127.0.0.1:9093
      # Clients reconnect to the address advertised, so HOST must name the relay's published port.
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://${SEAMKIT_KAFKA_HOSTNAME:-kafka}:9092,HOST://${SEAMKIT_KAFKA_ADDRESS:-127.0.0.1}:${SEAMKIT_KAFKA_PORT:-19092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /kafka-data/log
      # The same as BROKER_SETTINGS in seamkit/services/kafka/native.py, which says why.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_OFFSETS_RETENTION_CHECK_INTERVAL_MS: "1000"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: "500"
      KAFKA_GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: "500"
      KAFKA_GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: "500"
      KAFKA_GROUP_COORDINATOR_APPEND_LINGER_MS: "0"
      KAFKA_CONTROLLER_QUORUM_APPEND_LINGER_MS: "0"
      KAFKA_LOG_CLEANER_DEDUPE_BUFFER_SIZE: "2097152"
      KAFKA_LOG_RETENTION_MS: "-1"
      KAFKA_LOG_MESSAGE_TIMESTAMP_AFTER_MAX_MS: "9223372036854775807"
      KAFKA_HEAP_OPTS: -Xms256m -Xmx512m
      # The collector stays G1, which the image's class-data archives were made with.
      KAFKA_JVM_PERFORMANCE_OPTS: -XX:TieredStopAtLevel=1 -XX:+UseG1GC
    # Podman refuses `uid=`, and some runtimes ignore the mode over a folder that the image has.
    tmpfs: ["/kafka-data:mode=1777"]
    healthcheck:
      # Kafka's own tools start a JVM each. This sends ApiVersions and waits for a byte of the answer.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/9092 && printf '\0\0\0\12\0\22\0\0\0\0\0\1\377\377' >&3 && read -r -t 5 -n 1 <&3
      interval: 1s
      timeout: 10s
      retries: 120

  kafka-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, kafka]
    command: ["TCP-LISTEN:19092,fork,reuseaddr,nodelay,backlog=128", "TCP:kafka:19092,nodelay"]
    # The broker must know this port, so it is fixed here. seamkit starts a relay of its own first.
    ports: ["127.0.0.1:${SEAMKIT_KAFKA_PORT:-19092}:19092"]
