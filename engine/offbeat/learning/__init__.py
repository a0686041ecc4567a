"""The Learner, which alone owns learned state: the replay store, training runs, versions and calibration.

It hears from Engines only through evidence, and answers only with releases. It does no I/O and reads no clock.
"""
