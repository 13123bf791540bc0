"""The store: the key, manifest and status of each artifact, its public copies, bundles and cleaning."""
