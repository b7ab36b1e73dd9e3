# Lets `docker compose up` work from the top of the repository too.
name: silofit
include:
  - docker/compose.yaml
