# A standing server. SILOFIT_KIT is the server's kit, and must be readable by SILOFIT_USER. See docs/docker.md.
name: silofit-server

services:
  server:
    image: silofit:0.2.0
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile}
    user: ${SILOFIT_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    command: [silofit, server, --keep-serving, --listen, "0.0.0.0:7443", --kit, /kit, --out, /state/studies]
    ports: ["${SILOFIT_PORT:-7443}:7443"]
    volumes: ["${SILOFIT_KIT:-../kits/server}:/kit:ro", "studies:/state"]

# The queue and the results.
volumes: {studies: {}}
