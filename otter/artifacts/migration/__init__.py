"""The upgrade of what releases up to 0.5.0 stored. No other module knows their formats.

It runs while a plan is opened, for the artifacts that the config names. Each step adds a file atomically and
deletes nothing, so an interrupted migration is simply repeated.
"""
