"""The thin shell that connects Intake and Engines through Kafka, and serves HTTP."""
