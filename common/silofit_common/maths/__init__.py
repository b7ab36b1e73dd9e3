"""The objective and its pieces. Nothing here imports Flower or gRPC.

F(w, b) = (1/n) Σ loss(y, z·w + b) + l1·‖w‖₁ + l2·‖w‖²
"""
