# Not in the `integ` profile: SurrealDB is under the Business Source License.
services:
  surrealdb:
    image: ${SEAMKIT_SURREALDB_IMAGE:-surrealdb/surrealdb:v3.3.5@sha256:3db515b88e79737aa828c05fbf1515748004ba57495ff89a013851cc3f1ad4b9}
    profiles: [surrealdb]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command: [start, --no-banner, --bind, "0.0.0.0:8000", memory]
    environment:
      SURREAL_USER: root
      SURREAL_PASS: ${SEAMKIT_SURREALDB_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      SURREAL_ONLINE_VERSION_CHECK: "false"
      SURREAL_HTTP_MAX_RPC_BODY_SIZE: "134217728"
      SURREAL_LOG: warn
      NO_COLOR: "1"
    healthcheck:
      test: [CMD, /surreal, is-ready, --endpoint, "ws://127.0.0.1:8000"]
      interval: 1s
      timeout: 10s
      retries: 120

  surrealdb-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [surrealdb]
    command: ["TCP-LISTEN:8000,fork,reuseaddr,nodelay,backlog=128", "TCP:surrealdb:8000,nodelay"]
    ports: ["127.0.0.1::8000"]
