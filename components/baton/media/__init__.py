"""The images that a request names. They are untrusted: see docs/reference/http.md."""
