# One site. SILOFIT_KIT is its kit and SILOFIT_DATA a folder with its table. See docs/docker.md.
# To approve: docker compose -f compose.site.yaml exec site silofit approve --kit /kit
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
    environment: [SILOFIT_PROXY, TMPDIR=/state]  # a large table is spooled there, and a tmpfs would hold it in memory
    working_dir: /data
    # The ledger, the approvals, the audit log and the reports lie in the kit, as they do without Docker.
    # Up to 0.2 they lay on the volume. They are moved from there, with the ledger last.
    command:
      - sh
      - -ec
      - |
        if [ -e "$$2/ledger.sqlite" ]; then
          if [ -e "$$1/ledger.sqlite" ] && ! cmp -s "$$1/ledger.sqlite" "$$2/ledger.sqlite"; then
            echo "error: The kit and the volume each hold a ledger, and two cannot be merged. Rename ledger.sqlite" \
              "where fewer studies were answered. The site then cannot guard against comparisons with those." >&2
            exit 2
          fi
          if [ -e "$$1/audit.jsonl" ] && [ ! -e "$$1/audit.earlier.jsonl" ]; then
            cp "$$1/audit.jsonl" "$$1/audit.earlier.jsonl"
          fi
          for each in audit.jsonl studies reports policy.toml.witness ledger.sqlite; do
            if [ -e "$$2/$$each" ]; then cp -R "$$2/$$each" "$$1/"; fi
          done
          sync
          mv "$$2/ledger.sqlite" "$$2/ledger.moved"
        fi
        exec silofit client "$$0" --kit "$$1" --keep-serving --wait 0
      - ${SILOFIT_TABLE:-table.csv}
      - /kit
      - /state
    volumes: ["${SILOFIT_KIT:-./kit}:/kit", "${SILOFIT_DATA:-./data}:/data:ro", "ledger:/state"]

volumes: {ledger: {}}
