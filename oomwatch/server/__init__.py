"""The HTTP API, the Prometheus exporter and the live page."""
