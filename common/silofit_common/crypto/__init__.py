"""Kits, keys and masks. Every primitive comes from `cryptography`, hashlib or PyCryptodome."""
