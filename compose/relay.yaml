# A server sits only on the internal network, where no port can be published. Its relay sits on both
# networks and forwards one port to that server and nowhere else.
services:
  relay:
    image: ${SEAMKIT_RELAY_IMAGE:-alpine/socat:1.8.1.3@sha256:e8a6e8868a8e6e01d9c2c321a8f8d4474d2d741d962462e5c5a124a8e66a0055}
    networks: [internal, edge]
    # Older engines forward unknown names to the host's resolver. Containers' names still resolve.
    dns: [127.0.0.1]
    # From Docker 29 a container may otherwise open only 1,024 files. Some engines can give no more than this.
    ulimits: { nofile: 20000 }
    read_only: true
    cap_drop: [ALL]
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, socat, -V]
      interval: 2s
      timeout: 10s
      retries: 30
