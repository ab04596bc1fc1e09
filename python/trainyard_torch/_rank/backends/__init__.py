"""The rules of each backend: what it refuses, in which order it runs calls, and when they end."""
