"""MQTT at QoS 1, for asyncio.

The subscriber and the publisher each have a connection, so neither can stop the other.
"""
