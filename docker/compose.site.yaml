# One site. SILOFIT_KIT is its kit and SILOFIT_DATA a folder with its table. See docs/docker.md.
# To approve: docker compose -f compose.site.yaml exec site silofit approve --kit /kit --policy /state/policy.toml
name: silofit-site

services:
  site:
    image: silofit-site:0.2.0
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: site}
    user: ${SILOFIT_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    environment: [SILOFIT_PROXY]
    working_dir: /data
    # The ledger, the approvals, the audit log and the reports lie beside the policy, so that goes onto the volume.
    command: [sh, -c, 'cp "$$1/policy.toml" "$$2" && exec silofit client "$$0" --kit "$$1" --policy "$$2/policy.toml"
      --keep-serving --wait 0', "${SILOFIT_TABLE:-table.csv}", /kit, /state]
    volumes: ["${SILOFIT_KIT:-./kit}:/kit:ro", "${SILOFIT_DATA:-./data}:/data:ro", "ledger:/state"]

# Never remove this volume: the ledger is what keeps two studies from showing a person together.
volumes: {ledger: {}}
