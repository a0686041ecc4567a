"""Topics of records, in Kafka or in one SQLite file, behind one `interface`. Only `kafka*` modules touch aiokafka."""
