"""The front door: command line, HTTP API and demo."""
