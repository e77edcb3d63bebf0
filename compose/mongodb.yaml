# Not in the `integ` profile: MongoDB is under the Server Side Public License.
# The node starts with no replica set and no user. seamkit gives it both.
services:
  mongodb:
    image: ${SEAMKIT_MONGODB_IMAGE:-mongo:8.0.38@sha256:479e85ced54ffb8a40dade1dcde2da2a9ae858515b9415e9cc54bfb8f0575d01}
    profiles: [mongodb]
    networks: [internal]
    dns: [127.0.0.1]
    ulimits: { nofile: 20000 }
    user: mongodb
    # A replica set asks for a login when it has a key file, which only its own user may be able to read.
    entrypoint:
      - bash
      - -c
      - >-
        umask 077 && echo "$$KEY" >/tmp/key &&
        exec mongod --bind_ip_all --port "$$PORT" --replSet "$$REPLICA_SET" $${KEY:+--keyFile /tmp/key} "$$@"
      - bash
    command:
      - --quiet
      - --nounixsocket
      # Small files and a small cache. The files of dropped collections go after seconds, not minutes.
      - --oplogSize=256
      - --syncdelay=5
      - --wiredTigerCacheSizeGB=0.5
      - --wiredTigerEngineConfigString=log=(file_max=8MB,prealloc=false)
      - --setParameter=minSnapshotHistoryWindowInSeconds=5
      - --setParameter=diagnosticDataCollectionEnabled=false
      - --setParameter=indexBuildMinAvailableDiskSpaceMB=0
      # Quicker logins.
      - --setParameter=scramSHA256IterationCount=5000
      # A failed test's errors are read from the log.
      - --setParameter=logComponentVerbosity={assert:3}
    environment:
      KEY: ${SEAMKIT_MONGODB_SECRET:-5ea3c1705ea3c1705ea3c1705ea3c170}
      PORT: "27017"
      REPLICA_SET: seamkit
      # Without it the server's allocator crashes on Linux 6.19 and some later kernels.
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/$$PORT"]
      interval: 1s
      timeout: 10s
      retries: 120

  mongodb-relay:
    extends: { file: relay.yaml, service: relay }
    profiles: [mongodb]
    command: ["TCP-LISTEN:27017,fork,reuseaddr,nodelay,backlog=128", "TCP:mongodb:27017,nodelay"]
    ports: ["127.0.0.1::27017"]
