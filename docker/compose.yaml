# A server and three sites over mutual TLS. The model ends up in ./out. See docs/docker.md.
name: silofit

x-service: &service
  image: silofit:0.2.0
  pull_policy: never
  user: ${SILOFIT_USER:-1000:1000}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-site: &site
  <<: *service
  working_dir: /site
  command: [sh, -c, "exec silofit client table.* --server server:7443 --kit kit --policy policy.toml --study job.toml --wait 120"]
  depends_on:
    server: {condition: service_healthy}

services:
  # The only service that runs as root, to hand each volume to its user. It has no network.
  setup:
    image: silofit:0.2.0
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile}
    user: root
    network_mode: none
    command: [python, /opt/prepare.py, /volumes, /shards, /job.toml, /out, "${SILOFIT_USER:-1000:1000}"]
    volumes:
      - ${SILOFIT_SHARDS:-./shards}:/shards:ro
      - ${SILOFIT_JOB:-./job.toml}:/job.toml:ro
      - ${SILOFIT_OUT:-./out}:/out
      - authority:/volumes/authority
      - operator:/volumes/operator
      - server:/volumes/server
      - site1:/volumes/site1
      - site2:/volumes/site2
      - site3:/volumes/site3

  server:
    <<: *service
    working_dir: /server
    command: [silofit, server, --config, job.toml, --listen, "0.0.0.0:7443", --sites, "3", --kit, kit,
              --out, /out, --overwrite, --wait, "120"]
    volumes: ["server:/server:ro", "${SILOFIT_OUT:-./out}:/out"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 7443), 2)"]
      interval: 2s
      retries: 30

  site1: {<<: *site, volumes: ["site1:/site"]}
  site2: {<<: *site, volumes: ["site2:/site"]}
  site3: {<<: *site, volumes: ["site3:/site"]}

volumes: {authority: {}, operator: {}, server: {}, site1: {}, site2: {}, site3: {}}
