"""The plan: how rows become a design matrix. Fit, predict, check, adapt and export all go through it."""
