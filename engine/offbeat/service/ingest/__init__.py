"""From Kafka, MQTT, HTTP and files into the journal. It touches no Engine, except to hear its verdict on a POST."""
