# For Docker Desktop and Docker before 28, which give the server no cgroup to divide. A watchdog
# then holds the limits, which is enough for a developer's own machine.
#
#   docker compose -f compose.yaml -f deploy/compose.watchdog.yaml up
services:
  executor:
    environment:
      EXECUTOR_ALLOW_WATCHDOG_BEYOND_LOOPBACK: "true"
    security_opt: !override
      - no-new-privileges
      - seccomp=deploy/profiles/seccomp.json
      - apparmor=nsjail-executor
      - systempaths=unconfined
