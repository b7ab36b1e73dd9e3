"""What the server may ask and what a site may answer. Nothing on the wire is pickled or evaluated."""

PROTOCOL = 2
