services:
  rabbitmq:
    image: ${SEAMKIT_RABBITMQ_IMAGE:-rabbitmq:4.3.6-management-alpine@sha256:3ef7f7e89fed709a78f79b8b5f4e30e1312a1d4089da752e23595566d9d61a95}
    profiles: [integ, rabbitmq]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    environment:
      RABBITMQ_NODENAME: rabbit@localhost
      RABBITMQ_DEFAULT_USER: seamkit-admin
      RABBITMQ_DEFAULT_PASS: ${SEAMKIT_RABBITMQ_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      # 4.3 would refuse what pika's plain queue_declare() and Celery's prefetch ask for.
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: >-
        +S 2:2 +stbt u
        -rabbit permit_deprecated_features #{transient_nonexcl_queues=>true,global_qos=>true}
    healthcheck:
      # rabbitmq-diagnostics costs a second of CPU, and as root it can leave a cookie that stops the boot.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 1s
      timeout: 10s
      retries: 120

  rabbitmq-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, rabbitmq]
    entrypoint:
      - sh
      - -c
      - >-
        socat TCP-LISTEN:5672,fork,reuseaddr,nodelay,backlog=128 TCP:rabbitmq:5672,nodelay &
        socat TCP-LISTEN:15672,fork,reuseaddr,nodelay,backlog=128 TCP:rabbitmq:15672,nodelay
    ports: ["127.0.0.1::5672", "127.0.0.1::15672"]
