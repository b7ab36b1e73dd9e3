"""A Flower Grid for each runtime, with the sites known by name."""
