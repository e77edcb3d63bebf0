services:
  mailpit:
    image: ${SEAMKIT_MAILPIT_IMAGE:-axllent/mailpit:v1.33.1@sha256:aef2aacc11f075ec0fb6874275ee4a421e688e11a96ebb296134d1735c7761ce}
    profiles: [integ, mailpit]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    environment:
      MP_SMTP_AUTH_ACCEPT_ANY: "true"
      MP_SMTP_AUTH_ALLOW_INSECURE: "true"
      # By default it looks up each client's name and its own newest version, and its pages load remote files.
      MP_SMTP_DISABLE_RDNS: "true"
      MP_DISABLE_VERSION_CHECK: "true"
      MP_BLOCK_REMOTE_CSS_AND_FONTS: "true"
      # By default it keeps 500 messages, with up to 100 recipients each.
      MP_MAX_MESSAGES: "0"
      MP_SMTP_MAX_RECIPIENTS: "10000"
      MP_COMPRESSION: "0"
      MP_DATABASE: /tmp/mailpit.db
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, /mailpit, readyz]
      interval: 1s
      timeout: 10s
      retries: 120

  mailpit-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, mailpit]
    entrypoint:
      - sh
      - -c
      - >-
        socat TCP-LISTEN:1025,fork,reuseaddr,nodelay,backlog=128 TCP:mailpit:1025,nodelay &
        socat TCP-LISTEN:8025,fork,reuseaddr,nodelay,backlog=128 TCP:mailpit:8025,nodelay
    ports: ["127.0.0.1::1025", "127.0.0.1::8025"]
