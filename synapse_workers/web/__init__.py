"""The HTTP API, which is a FastAPI application, and the browser console in `static/`."""
