"""Making non-IID sites, and comparing strategies on them."""
