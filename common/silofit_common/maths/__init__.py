"""The objective and its pieces. Nothing here imports Flower or gRPC.

F(w, b) = (1/n) Σ loss(r) + l1·‖w‖₁ + l2·‖w‖², with r = z·w + b − y
"""
