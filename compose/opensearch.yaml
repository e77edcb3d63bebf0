services:
  opensearch:
    image: ${SEAMKIT_OPENSEARCH_IMAGE:-opensearchproject/opensearch:3.9.0@sha256:adfa61f85025d06b4aeb562e7e74fde7e31c437039c93c3862c17e9acebd6c7c}
    profiles: [integ, opensearch]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    # A node that lacks the query-insights plugin would refuse to start with that plugin's setting.
    command:
      - bash
      - -c
      - >-
        [ -d plugins/query-insights ] || set -- -u search.insights.top_queries.exporter.type;
        exec env "$$@" ./opensearch-docker-entrypoint.sh opensearch
    environment:
      DISABLE_INSTALL_DEMO_CONFIG: "true"
      DISABLE_SECURITY_PLUGIN: "true"
      DISABLE_PERFORMANCE_ANALYZER_AGENT_CLI: "true"
      # The collector stays G1, which the image's jvm.options asks for.
      OPENSEARCH_JAVA_OPTS: -Xms512m -Xmx512m -XX:TieredStopAtLevel=1 -XX:-AlwaysPreTouch
      # The same as NODE_SETTINGS in seamkit/services/opensearch/native.py, which says why.
      discovery.type: single-node
      cluster.routing.allocation.disk.threshold_enabled: "false"
      logger.rest.suppressed: debug
      # That plugin would otherwise make an index of its own, which tests would find among theirs.
      search.insights.top_queries.exporter.type: none
      # Checkpoints are snapshots.
      path.repo: /tmp/snapshots
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=5s"]
      interval: 1s
      timeout: 10s
      retries: 180

  opensearch-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, opensearch]
    command: ["TCP-LISTEN:9200,fork,reuseaddr,nodelay,backlog=128", "TCP:opensearch:9200,nodelay"]
    ports: ["127.0.0.1::9200"]
