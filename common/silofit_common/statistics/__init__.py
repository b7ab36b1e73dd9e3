"""What the server may ask of a site. Each request declares the sums and the clear fields of its answer."""
