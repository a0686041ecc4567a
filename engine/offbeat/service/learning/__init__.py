"""From evidence to releases: the Learner's loop, its training process, and the topic that carries its models."""
