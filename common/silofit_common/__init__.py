"""What the server and the sites share: the maths, the job, the wire protocol, the masks and the model file."""

import os

# Flower and gRPC read these at import. Silofit contacts no host but its own server, and words its own errors.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
