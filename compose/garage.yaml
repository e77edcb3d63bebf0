# The node starts with no layout and no key. seamkit gives it both; docs/s3.md has the commands.
services:
  garage:
    image: ${SEAMKIT_GARAGE_IMAGE:-dxflrs/garage:v2.6.0@sha256:4b5a318fc9fe2fbec5d3af590eeafe05d83492e6411266fa0b9e215c20264013}
    profiles: [integ, garage]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    command: [/garage, server]
    environment:
      # Garage wants 64 digits.
      GARAGE_RPC_SECRET: ${SEAMKIT_GARAGE_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}${SEAMKIT_GARAGE_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      # The image's one program is /garage.
      PATH: /
      RUST_LOG: warn
      NO_COLOR: "1"
    configs: [{ source: garage, target: /etc/garage.toml }]
    tmpfs: [/var/lib/garage]
    healthcheck:
      test: [CMD, /garage, status]
      interval: 1s
      timeout: 10s
      retries: 120

  garage-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [integ, garage]
    command: ["TCP-LISTEN:3900,fork,reuseaddr,nodelay,backlog=128", "TCP:garage:3900,nodelay"]
    ports: ["127.0.0.1::3900"]

configs:
  garage:
    content: |
      metadata_dir = "/var/lib/garage/meta"
      data_dir = "/var/lib/garage/data"
      replication_factor = 1
      compression_level = "none"
      rpc_bind_addr = "127.0.0.1:3901"
      rpc_public_addr = "127.0.0.1:3901"

      [s3_api]
      s3_region = "${SEAMKIT_GARAGE_REGION:-garage}"
      api_bind_addr = "0.0.0.0:3900"
