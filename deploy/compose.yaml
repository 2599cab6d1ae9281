# A development stack: simulated evidence, and an issuer that gives anyone any token. That is why
# every port is on loopback. docs/deployment.md says what production needs instead.
name: tollhouse

x-tollhouse: &tollhouse
  image: ${TOLLHOUSE_IMAGE:-tollhouse:local}
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-engine: &engine ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

services:
  manager:
    <<: *tollhouse
    build:
      context: ..
      args: [BASE]
    ports: ["127.0.0.1:${TOLLHOUSE_PORT:-8443}:8443"]
    volumes:
      - *engine
      - ./tollhouse.toml:/etc/tollhouse/tollhouse.toml:ro
      - state:/var/lib/tollhouse
    sysctls: [net.ipv4.ip_forward=0] # it joins every app's network, and must not link them
    restart: unless-stopped
    stop_grace_period: 60s # to drain calls, then stop the apps and remove their networks
    depends_on: [issuer]

  issuer:
    <<: *tollhouse
    entrypoint: [python, -m, tollhouse.demo.issuer]
    command: [--listen, "0.0.0.0:9000", --url, "http://issuer:9000"]
    user: nobody
    stop_signal: SIGINT
    ports: ["127.0.0.1:${ISSUER_PORT:-9000}:9000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import socket; socket.create_connection(("127.0.0.1", 9000))

  registry:
    image: ${REGISTRY_IMAGE:-registry:3}
    ports: ["127.0.0.1:${REGISTRY_PORT:-5050}:5000"]
    volumes: ["images:/var/lib/registry"]

  # Builds the example app with its price label, pushes it, has the manager load it by digest,
  # and exits. Run it again after editing the manifest to reprice the app while it serves.
  example:
    <<: *tollhouse
    entrypoint: [python, /example/publish.py]
    command: ["127.0.0.1:${REGISTRY_PORT:-5050}/example"]
    environment: [BASE]
    volumes:
      - *engine
      - ./example:/example:ro
      - ../tollhouse/demo:/source:ro
      - state:/var/lib/tollhouse:ro
    healthcheck: { disable: true }
    depends_on:
      manager: { condition: service_healthy }
      issuer: { condition: service_healthy }
      registry: { condition: service_started }

volumes:
  state:
  images:
