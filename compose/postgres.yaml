x-versions:
  "14": postgres:14.25-alpine@sha256:e7d9e6aac7fe3232f7661da103aebc0ce38b04105b46af5e9edd5ef6bc343f20
  "15": postgres:15.20-alpine@sha256:23799e521dee9265a8b388ecf3bc0f1eaa34b95be67f5a76af4f8f6adb44c720
  "16": postgres:16.16-alpine@sha256:81e77a4833487b8132fe4b00bedd39dc3f74b8641e387f19312a48f7de218c2e
  "17": postgres:17.12-alpine@sha256:a77aa70e641402a21411b92b721c58d10f23b50ae5fdd2333efd22d166e1e5f7
  "18": postgres:18.7-alpine@sha256:b6972e1115a4ff8eba5d7f7d19184926d1e16d7d1136ae1e1a7ebf286da0f015
  # For a locale: Alpine's images compare bytes, whatever locale they report.
  16-debian: postgres:16.16-bookworm@sha256:a49f7438ba03589f9b1ca062f2da82e899b48ea1dc50d2449fa09a70be83ebca
  17-debian: postgres:17.12-bookworm@sha256:40865bc877a289da75963d97d72b59633f639fc5af7a4e856bfa3714cae5b536
  18-debian: postgres:18.7-bookworm@sha256:ece55f7868da684e400f82f1030a050718adbdd65c23aa500c486f6e2950dc0f
  16-vector: pgvector/pgvector:0.8.7-pg16-bookworm@sha256:7b822b0aac60967beb1ea5e576b8602c94c300a157d187f385ae3e0da199b90a
  17-vector: pgvector/pgvector:0.8.7-pg17-bookworm@sha256:ac08538c6f8b9904c33c8224c5e5706dbe760aca29db1d096972b4052c22a75d
  18-vector: pgvector/pgvector:0.8.7-pg18-bookworm@sha256:2358fcba361ed2233a5ed81b5fe4ca779ccb304120ce531a3bf51c0ed7e2bc11
  16-postgis: postgis/postgis:16-3.5@sha256:94146ac37bc61e2322f88016056c5920729cb8c64c8542ed590af8fc2abdac07
  17-postgis: postgis/postgis:17-3.5@sha256:01a6a70e41e6c4467c8f55f6063555ed72db2d6662cd0d571040d42eadaeb6f6

services:
  postgres:
    image: ${SEAMKIT_POSTGRES_DEBIAN_IMAGE:-${SEAMKIT_POSTGRES_IMAGE:-postgres:17.12-bookworm@sha256:40865bc877a289da75963d97d72b59633f639fc5af7a4e856bfa3714cae5b536}}
    profiles: [integ, postgres]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command:
      - --fsync=off
      - --synchronous_commit=off
      - --full_page_writes=off
      - --max_connections=300
      - --max_prepared_transactions=32
      - --max_wal_size=128MB
      - --timezone=UTC
      # A failed test's SQL trace is read from the log, by the name of its database.
      - --log_statement=all
      - --log_lock_waits=on
      - --log_checkpoints=off
      - --log_parameter_max_length=200
      - "--log_line_prefix=%m [%p] %d "
    environment:
      POSTGRES_PASSWORD: ${SEAMKIT_POSTGRES_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=en_US.UTF-8 --lc-messages=C --no-sync
      # Version 18 refuses a mount at the usual place; this one serves 14 to 18.
      PGDATA: /pgdata/data
    tmpfs: ["/pgdata:mode=1777"]
    shm_size: 256m
    healthcheck:
      # Over TCP, because the first start runs a temporary server on the socket alone.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 1s
      timeout: 10s
      retries: 120

  postgres-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, postgres]
    command: ["TCP-LISTEN:5432,fork,reuseaddr,nodelay,backlog=128", "TCP:postgres:5432,nodelay"]
    ports: ["127.0.0.1::5432"]
