"""WeatherBench 2 scoring: per-forecast statistics on the device, then the metrics derived from them."""
