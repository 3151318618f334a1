"""Debian's servers and load generators: how to start each, and how to read and check its output."""
