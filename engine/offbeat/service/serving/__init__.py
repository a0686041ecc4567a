"""From the journal to forecasts and alerts: this worker's Engines, their checkpoints, and who owns which."""
