"""From the forecasts and alerts topics to MQTT and to webhooks. One worker does this for the whole group."""
