"""Runs the prefix lint on live calls and on files, and stores its findings."""
