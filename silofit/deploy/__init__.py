"""Getting ready for a federation on separate machines: kits, and checking a site's file."""
