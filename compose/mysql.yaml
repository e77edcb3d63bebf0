services:
  mysql:
    image: ${SEAMKIT_MYSQL_IMAGE:-mysql:8.4.11@sha256:6ea90827b1100f8f2ae306a539f86d2c264a26ed435a2a9f75551dd5c3aeb242}
    profiles: [integ, mysql]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command:
      - --character-set-server=utf8mb4
      - --skip-log-bin
      - --mysqlx=0
      - --max-connections=300
      - --default-time-zone=+00:00
      - --innodb-flush-method=nosync
      - --innodb-flush-log-at-trx-commit=2
      - --innodb-doublewrite=0
      - --innodb-use-native-aio=0
      - --innodb-redo-log-capacity=16M
      # A failed test's SQL trace is read from this history.
      - --performance-schema-consumer-events-statements-history-long=1
    environment:
      MYSQL_ROOT_PASSWORD: ${SEAMKIT_MYSQL_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
    tmpfs: [/var/lib/mysql]
    healthcheck:
      # Over TCP, because the first start runs a temporary server on the socket alone.
      test: [CMD, mysqladmin, ping, -h, 127.0.0.1]
      interval: 1s
      timeout: 10s
      retries: 120

  mysql-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, mysql]
    command: ["TCP-LISTEN:3306,fork,reuseaddr,nodelay,backlog=128", "TCP:mysql:3306,nodelay"]
    ports: ["127.0.0.1::3306"]
