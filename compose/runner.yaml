# Runs the tests inside the internal network, for `seamkit run --runner`. seamkit adds the project's
# folder, the user, the command and the services' addresses.
services:
  runner:
    image: ${SEAMKIT_RUNNER_IMAGE:-python:3.12.16-slim-trixie@sha256:191083cdf6c7bda8c76158983163ead5d5cf7b77cf3033e805bb0f5296f51b4b}
    profiles: [runner]
    x-one-shot: true
    networks: [internal]
    # Older engines pass questions about outside names to the host's resolver, even from an internal network.
    dns: [127.0.0.1]
    init: true
    ulimits: { nofile: 20000 }
    # Servers are also offered on this loopback, at the ports that the host gave them, which are higher.
    sysctls: { net.ipv4.ip_local_port_range: 16000 32000 }
    cap_drop: [NET_RAW]
    security_opt: ["no-new-privileges:true"]
    environment:
      HOME: /tmp
      # The user has no entry in the image's /etc/passwd.
      USER: runner
      SEAMKIT_IN_RUNNER: "1"
