# The same app on Flower's SuperLink and SuperNodes, with TLS and node authentication. See docs/docker.md.
name: silofit-superlink

x-service: &service
  image: silofit:0.2.0
  pull_policy: never
  user: ${SILOFIT_USER:-1000:1000}
  init: true
  cap_drop: [ALL]

x-node: &node
  <<: *service
  working_dir: /site
  command: [flower-supernode, --superlink, "superlink:8000", --port, "9094", --root-certificates, kit/ca.pem,
            --auth-supernode-private-key, kit/supernode.key, --node-config, node.toml]
  depends_on:
    register: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9094), 2)"]
    interval: 3s
    retries: 40

x-operator: &operator
  <<: *service
  volumes: ["operator:/operator"]
  environment: {FLWR_HOME: /operator}

services:
  setup:
    extends: {file: compose.yaml, service: setup}
    volumes:
      - ${SILOFIT_JOB:-./job.superlink.toml}:/job.toml:ro

  superlink:
    <<: *service
    working_dir: /server
    command: [flower-superlink, --host, 0.0.0.0, --port, "8000", --ssl-ca-certfile, kit/ca.pem,
              --ssl-certfile, kit/cert.pem, --ssl-keyfile, kit/key.pem,
              --enable-supernode-auth, --disable-runtime-dependency-installation]
    volumes: ["server:/server:ro", "${SILOFIT_OUT:-./out}:/out"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000), 2)"]
      interval: 3s
      retries: 40

  register:
    <<: *operator
    command:
      - sh
      - -ec
      - |
        printf '[superlink]\ndefault = "silofit"\n[superlink.silofit]\naddress = "superlink:8000"\n' > /operator/config.toml
        echo 'root-certificates = "/operator/ca.pem"' >> /operator/config.toml
        for key in /operator/*.pub; do flwr supernode register "$$key"; done
    depends_on:
      superlink: {condition: service_healthy}

  site1: {<<: *node, volumes: ["site1:/site"]}
  site2: {<<: *node, volumes: ["site2:/site"]}
  site3: {<<: *node, volumes: ["site3:/site"]}

  run:
    <<: *operator
    # flwr exits with 0 even if the run fails, so the app's last line decides.
    command:
      - sh
      - -ec
      - |
        flwr run /opt/flower_app --stream --run-config 'job="/server/job.toml" sites=3 out="/out" overwrite=true' | tee "$$FLWR_HOME/run.log"
        grep -q "The model and its report are in" "$$FLWR_HOME/run.log"
    depends_on:
      site1: {condition: service_healthy}
      site2: {condition: service_healthy}
      site3: {condition: service_healthy}

volumes: {authority: {}, operator: {}, server: {}, site1: {}, site2: {}, site3: {}}
