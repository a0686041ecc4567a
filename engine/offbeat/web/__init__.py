"""The HTTP API and the page.

It reaches Engines only through a Backend, which the service or the demo fills in.
"""
