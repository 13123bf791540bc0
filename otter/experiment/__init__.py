"""The pure resolution of a config into runs, systems and reports. Nothing here sees the store."""
