"""From a Grid of nodes to totals over named sites: checking, adding up, masking, quorums and waiting."""
