"""What is made of forecasts and readings: scores, alert rules, failed sensors, drift, and evidence for the Learner.

It may ask for forecasts, and changes no window and no model.
"""
