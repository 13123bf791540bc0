"""The types that data, models and jobs share."""
