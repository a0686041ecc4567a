"""Runs past readings through a Pipeline in time order, and makes a summary and a report of what happened.

The report is one HTML file with no scripts and nothing to fetch. The command line writes the files.
"""
