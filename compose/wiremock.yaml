services:
  wiremock:
    image: ${SEAMKIT_WIREMOCK_IMAGE:-wiremock/wiremock:3.13.2@sha256:0d4ecb3e4dc8213fd7a4d37d6a78f6e6b553a6d2e15bd51b0999781282ac61b3}
    profiles: [integ, wiremock]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command: [--disable-banner, --disable-request-logging, --container-threads, "200"]
    environment:
      JAVA_OPTS: -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/__admin/health"]
      interval: 1s
      timeout: 10s
      retries: 120

  wiremock-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, wiremock]
    command: ["TCP-LISTEN:8080,fork,reuseaddr,nodelay,backlog=128", "TCP:wiremock:8080,nodelay"]
    ports: ["127.0.0.1::8080"]
