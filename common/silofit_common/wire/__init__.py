"""How requests and answers travel: in Flower messages, over gRPC. Nothing on the wire is pickled or evaluated."""

PROTOCOL = 4
