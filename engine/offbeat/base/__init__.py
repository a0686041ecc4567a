"""What every other folder uses: errors, arrays, durations, logging, episodes and the archive format.

It knows nothing of readings or settings, and imports nothing else of Offbeat's engine.
"""
