"""Process-level services: errors, atomic files, checksums, signals, provenance and source digests."""
