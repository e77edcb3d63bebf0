x-versions:
  "8": redis:8.10.3-alpine@sha256:71885d8cc6e42f2bc0aa2eb853bfc4be200b5108a46ac50e117ae1df0531fb80

services:
  redis:
    image: ${SEAMKIT_REDIS_IMAGE:-redis:7.2.17-alpine@sha256:2f66de68111e64c3927859f158f8e666066dae2b97d9f82770a6f37a5aa1c335}
    profiles: [integ, redis]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command:
      - --requirepass
      - ${SEAMKIT_REDIS_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      - --databases
      - "256"
      - --save
      - ""
    environment:
      REDISCLI_AUTH: ${SEAMKIT_REDIS_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
    tmpfs: [/data]
    healthcheck:
      # redis-cli can exit 0 on an error reply.
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 1s
      timeout: 10s
      retries: 120

  redis-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, redis]
    command: ["TCP-LISTEN:6379,fork,reuseaddr,nodelay,backlog=128", "TCP:redis:6379,nodelay"]
    ports: ["127.0.0.1::6379"]
