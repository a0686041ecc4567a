"""The HTTP port: metrics, health, the JSON API and the page."""
