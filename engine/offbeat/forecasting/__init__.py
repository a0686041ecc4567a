"""From features to forecasts: encoding, the model or the baseline, the blend, intervals, spans and messages.

This is where torch comes in. It applies what has been learned, and learns nothing itself.
"""
